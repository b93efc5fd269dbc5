"""What selection assumes of installed libraries by their names."""

import sys

# These load none of a project's code by convention or configuration, and use few of its names unasked.
# Any other library may be a framework, as Django is.
SELF_CONTAINED = {
    *sys.stdlib_module_names,
    *("pytest", "_pytest", "testrunner", "hypothesis", "mock", "parameterized", "expecttest"),
    *("numpy", "scipy", "pandas", "sklearn", "matplotlib", "sympy", "mpmath", "networkx", "PIL"),
    *("torch", "torchvision", "torchaudio", "jax", "jaxlib", "einops", "jaxtyping", "freezegun"),
    *("typing_extensions", "attr", "attrs", "packaging", "tqdm", "six", "requests", "dateutil", "pytz"),
}
TAKE_ANY_VARIABLE = {"pydantic_settings", "dynaconf", "environ", "environs", "decouple"}
