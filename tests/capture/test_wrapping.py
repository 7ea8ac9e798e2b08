"""What `Capture.wrap` does to an SDK's functions."""

import pytest
from scripts import script

SDK = """
import copy, json, pickle, sys
from trackhub._capture.session import launched

def function(x): return x

class Sdk:
    def method(self, x): return x
    @staticmethod
    def static(x): return x
    @classmethod
    def of_class(cls, x): return cls.__name__

class Derived(Sdk): pass

seen = []
def after(result, *args):
    seen.append([result, *(getattr(each, "__name__", type(each).__name__) for each in args)])

for name in ("method", "static", "of_class"):
    launched().wrap(Sdk, name, after)
launched().wrap(sys.modules[__name__], "function", after)
"""


def test_each_kind_of_function_keeps_its_arguments():
    calls = "function(1), Sdk().method(2), Sdk.method(Sdk(), 3), Sdk().static(4), Derived.of_class(5)"
    assert eval(script(f"{SDK}{calls}\nprint(seen)").stdout) == [
        [1, "int"],
        [2, "Sdk", "int"],
        [3, "Sdk", "int"],
        [4, "int"],
        ["Derived", "Derived", "int"],
    ]


@pytest.mark.parametrize("copier", ["copy.deepcopy", "lambda each: pickle.loads(pickle.dumps(each))"])
def test_a_wrapped_function_can_be_copied(copier):
    copies = f"map({copier}, [function, Sdk().method, Sdk.static, Derived.of_class])"
    assert script(f"{SDK}print([each(1) for each in {copies}])").stdout == "[1, 1, 1, 'Derived']\n"
