"""One window-attention block over photographs of different sizes, in one batch.

The block needs no training: a patch's query and key describe its colour, so that it attends to
the patches near it that look alike. The picture shows the weights of one query in each photograph.
They are read from the backward, since the gradient of an output by a value is that value's weight.

The photographs ship with scikit-image.
"""

import argparse

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from skimage import data
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad
from torch.nn.utils.rnn import pad_sequence

import attnkit

PATCH, RADIUS = 8, 12
COLOUR_SPREAD = 0.12  # patches this far apart in RGB have 0.6 of the weight of equal ones

# The name in scikit-image, the credit, and the query's patch as (row, column).
PHOTOGRAPHS = [
    ("astronaut", "Eileen Collins. NASA, public domain", (14, 28)),
    ("chelsea", "Stefan van der Walt, CC0", (15, 20)),
    ("coffee", "Rachel Michetti, CC0", (17, 36)),
    ("rocket", "SpaceX, public domain", (46, 40)),
]


def project(colours: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One head, with q . k = -|a - b|^2 / 2 for colours a and b, up to a constant for each a."""
    x = (colours[:, :, None] - 0.5) / COLOUR_SPREAD
    k = torch.cat([x, -x.square().sum(-1, keepdim=True) / 2], -1)
    return pad(x, (0, 1), value=1.0), k, colours[:, :, None].clone().requires_grad_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="window.png")
    picture = parser.parse_args().picture
    device = "cuda" if torch.cuda.is_available() else "cpu"

    images = [torch.tensor(getattr(data, name)()) / 255 for name, _, _ in PHOTOGRAPHS]
    patches = [avg_pool2d(image.permute(2, 0, 1), PATCH).permute(1, 2, 0) for image in images]
    grids = torch.tensor([x.shape[:2] for x in patches], device=device)
    colours = pad_sequence([x.flatten(0, 1) for x in patches], True, padding_value=torch.nan)

    q, k, v = project(colours.to(device))
    out = attnkit.window_attention(q, k, v, window=2 * RADIUS + 1, grid=grids, scale=1.0)
    print(f"{attnkit.last_kernel()} on grids {grids.tolist()}")
    queries = [y * p.shape[1] + x for p, (_, _, (y, x)) in zip(patches, PHOTOGRAPHS, strict=True)]
    (weights,) = torch.autograd.grad(out[range(len(queries)), queries, 0, 0].sum(), v)

    figure = Figure(figsize=(15, 6.4), layout="constrained")
    panels = figure.subplots(2, len(images), width_ratios=[x.shape[1] / len(x) for x in images])
    for b, (_, credit, (y, x)) in enumerate(PHOTOGRAPHS):
        height, width, _ = patches[b].shape
        seen = weights[b, : height * width, 0, 0].view(height, width, 1).cpu()
        print(f"{credit}: the query's weights sum to {seen.sum():.4f}")
        light = (seen / seen.max()).repeat_interleave(PATCH, 0).repeat_interleave(PATCH, 1)
        image = images[b][: height * PATCH, : width * PATCH]
        for axes, shown in zip(panels[:, b], (image, image * (0.15 + 0.85 * light)), strict=True):
            axes.imshow(shown, extent=(0, width, height, 0))
            for r, colour in (RADIUS, "white"), (0, "cyan"):
                axes.add_patch(
                    Rectangle((x - r, y - r), 2 * r + 1, 2 * r + 1, fill=False, ec=colour)
                )
            axes.set_axis_off()
        panels[0, b].set_title(f"{height} x {width} patches\n{credit}", fontsize=9)
    figure.suptitle("A query (cyan), its window (white), and below, the patches that it attends to")
    figure.savefig(picture)
    print(f"saved {picture}")


if __name__ == "__main__":
    main()
