import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
SOURCE = (ROOT / "flash_attn_func" / "__init__.py").read_text(encoding="utf-8")

setup(
    name="flash-attn-func",
    version=re.findall(r'^__version__ = "(.+)"', SOURCE, re.MULTILINE)[0],
    description="FlashAttention that works under every PyTorch transform",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="BSD-3-Clause",
    packages=find_packages(include=["flash_attn_func", "flash_attn_func.*"]),
    package_data={
        "flash_attn_func": ["py.typed"],
        "flash_attn_func._backends.native_cpu": ["csrc/*"],
    },
    python_requires=">=3.10",
    install_requires=["torch>=2.6"],
    extras_require={
        "flash-attn": ["flash-attn>=2.7.4,<3"],
        "transformers": ["transformers>=5.27"],
        "examples": ["matplotlib", "tqdm", "transformers>=5.27"],
    },
    classifiers=[
        "Intended Audience :: Science/Research",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
