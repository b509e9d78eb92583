"""The shapes of real models' parameters, in the order in which the models register them."""


def llama(layers=22, width=2048, hidden=5632, key_width=256, words=32000):
    """TinyLlama, with 1.1B parameters."""
    attention = [(width, width), (key_width, width), (key_width, width), (width, width)]
    block = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(words, width), *block * layers, (width,), (words, width)]


def gpt2(layers=12, width=768, words=50257):
    def linear(inputs, outputs):
        return [(inputs, outputs), (outputs,)]

    norm = [(width,), (width,)]
    attention = [*norm, *linear(width, 3 * width), *linear(width, width)]
    block = [*attention, *norm, *linear(width, 4 * width), *linear(4 * width, width)]
    return [(words, width), (1024, width), *block * layers, *norm]


def unet(widths=(320, 320, 640, 640, 960, 640, 320), channels=3):
    """Convolutions of Stable Diffusion's widths. The last bias leaves a whole bucket unaligned."""
    sides = zip((channels, *widths), (*widths, channels), strict=True)
    return [shape for low, high in sides for shape in [(high, low, 3, 3), (high,)]]
