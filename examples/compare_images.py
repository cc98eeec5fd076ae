"""Compare an image from the user with an image from a tool, in one run.

python examples/compare_images.py                      # a scripted model
python examples/compare_images.py --model anthropic:claude-sonnet-4-6
"""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw

from foveate import Agent, MockLLM, ToolCall, ToolOutput, attach, tool


@tool()
def get_bank_statement() -> ToolOutput:
    """Return a screenshot of the latest card payment in the bank's app."""
    screen = Image.new("RGB", (480, 160), "white")
    ImageDraw.Draw(screen).text((24, 60), "Card payment: 20.00", fill="black", font_size=36)
    return ToolOutput("The latest payment.", parts=[attach(screen)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="vendor:model")
    script = [ToolCall("get_bank_statement"), "No: the bank shows 20.00, which is not the total."]
    agent = Agent(parser.parse_args().model or MockLLM(script), tools=[get_bank_statement])

    receipt = attach(Path(__file__).with_name("receipt.png"))
    result = agent.run_sync([receipt, "Did the bank charge me this receipt's total?"])

    print(result.answer)
    ids = [ref.id for message in result.messages for ref in message.media]
    print(f"The run references {len(ids)} images: {', '.join(ids)}")


if __name__ == "__main__":
    main()
