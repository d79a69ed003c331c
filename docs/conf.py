import warnings

from sphinx_astropy.conf.v2 import *

import skyaffiliate

project = "skyaffiliate"
author = copyright = "the skyaffiliate developers"
release = skyaffiliate.__version__

extensions += ["sphinx_gallery.gen_gallery"]
exclude_patterns += ["examples"]
suppress_warnings += ["config.cache"]
automodapi_inheritance_diagram = False
autoclass_content = "class"
autodoc_typehints = "none"  # the docstrings give the types
default_role = "py:obj"
html_theme_options["show_nav_level"] = 1

intersphinx_mapping |= {
    "photutils": ("https://photutils.readthedocs.io/en/stable/", None),
    "specreduce": ("https://specreduce.readthedocs.io/en/stable/", None),
    "spectral_cube": ("https://spectral-cube.readthedocs.io/en/latest/", None),
    "specutils": ("https://specutils.readthedocs.io/en/stable/", None),
}

TUTORIALS = (
    "muse_cube",
    "long_slit",
    "fibre_frame",
    "infrared_nod",
    "deep_field",
    "assess_pipeline",
)


def get_tutorial_rank(file_name):
    return TUTORIALS.index(file_name.removesuffix(".py"))


def raise_on_warnings(*_):
    """Fail the build if a tutorial gives a warning that needs action, or one from a library."""
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "Minor", skyaffiliate.SkySubtractionWarning)
    for category in DeprecationWarning, PendingDeprecationWarning, ResourceWarning:
        warnings.simplefilter("ignore", category)


def reset_warnings(_configuration, _file_name, when):
    if when == "before":
        raise_on_warnings()
    else:
        warnings.resetwarnings()


sphinx_gallery_conf = {
    "examples_dirs": "examples",
    "gallery_dirs": "tutorials",
    "filename_pattern": r"\.py$",
    "within_subsection_order": get_tutorial_rank,
    "reset_modules": ("matplotlib", reset_warnings),
    "reset_modules_order": "both",
    "abort_on_example_error": True,
    "download_all_examples": False,
    "write_computation_times": False,
}
