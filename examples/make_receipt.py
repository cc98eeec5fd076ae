"""Generate receipt.png, the sample that the README asks a model to read."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

ITEMS = {"Lentil soup": 6.50, "Rye sandwich": 8.25, "Lemon tart": 4.80, "Green tea": 3.90}


def draw_receipt(items: dict[str, float]) -> Image.Image:
    image = Image.new("L", (400, 220 + 44 * len(items)), "white")
    canvas = ImageDraw.Draw(image)

    def draw_row(y: int, label: str, amount: float, font_size: int) -> None:
        font = ImageFont.load_default(font_size)
        canvas.text((30, y), label, font=font)
        canvas.text((370, y), f"${amount:.2f}", font=font, anchor="ra")

    canvas.text((200, 30), "SAMPLE CAFE", font=ImageFont.load_default(34), anchor="ma")
    for index, (name, price) in enumerate(items.items()):
        draw_row(110 + 44 * index, name, price, 24)
    separator_y = image.height - 100
    canvas.line([(30, separator_y), (370, separator_y)], width=2)
    draw_row(separator_y + 24, "TOTAL", sum(items.values()), 32)
    return image


if __name__ == "__main__":
    draw_receipt(ITEMS).save(Path(__file__).with_name("receipt.png"), optimize=True)
