from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="msgen-vqa",
    version="0.1.0",
    description="Visual question answering that explains its answers in words and boxes",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.15",
    packages=find_packages(include=["msgen", "msgen.*", "*_msgen"]),
    package_data={"msgen": ["default/*", "pages/*.jpg", "pages/templates/*"]},
    py_modules=["msgen_cli"],
    install_requires=[
        "accelerate>=1.1",
        "datasets>=4",
        "evaluate",
        "filelock",
        "httpcore2!=2.19.0",  # it overflows on the long timeouts that mirrors of the Hub ask for
        "huggingface_hub",
        "ijson",
        "jinja2",
        "numpy",
        "peft",
        "pillow>=10.1",
        "pyarrow",
        "pyyaml",
        "rapidfuzz",
        "safetensors",
        "scipy",
        "tokenizers",
        "torch>=2.16",
        "tqdm",
        "transformers>=5.27,<6",
    ],
    extras_require={
        "demo": ["gradio>=6.34,<7"],
        "heic": ["pillow-heif"],
        "java-metrics": ["pycocoevalcap"],
        "dev": ["hypothesis", "mypy", "playwright", "pytest", "ruff", "types-PyYAML", "types-tqdm"],
    },
    entry_points={"console_scripts": ["msgen = msgen_cli:main"]},
)
