"""Every use of the SDK's private names, each with its reason.

Scalars, params, the summary and the status arrive without any of them. Where a release lacks one, the function
says what it does instead.
"""
