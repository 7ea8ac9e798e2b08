"""Every use of the SDK's private names, each with its reason.

Scalars, params, the summary and the status arrive without any of them. Where a release may lack a name, the
function that uses it says what happens instead.
"""
