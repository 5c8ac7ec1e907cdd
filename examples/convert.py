"""Write a BF16 checkpoint again with FP8 experts, then load the result.

python examples/convert.py granite-fp8 [--model NAME]
"""

import argparse

import moefp8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", help="a new or empty folder")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    args = parser.parse_args()

    # If this is interrupted, the same call resumes it.
    result = moefp8.convert(args.model, args.destination)

    model = moefp8.from_pretrained(result.destination)
    layers = sum(isinstance(module, moefp8.FP8Experts) for module in model.modules())
    print(f"Loaded {type(model).__name__} with {layers} FP8 expert layers")


if __name__ == "__main__":
    main()
