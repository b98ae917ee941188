"""diffusers' image VAE, whose one head is as wide as its 512 channels."""

from unittest import mock

import torch
from diffusers import AutoencoderKL

import attnkit
from reference import assert_near


def test_it_decodes_as_with_pytorch(device):
    vae = AutoencoderKL(block_out_channels=(512,), layers_per_block=0).to(device).eval()
    latents = torch.randn(2, 4, 7, 10, device=device, requires_grad=True)

    def image_and_gradient():
        with torch.backends.cudnn.flags(allow_tf32=False):
            image = vae.decode(latents).sample
            return image, *torch.autograd.grad(image.sin().sum(), latents)

    expected = image_and_gradient()
    ours = mock.Mock(wraps=attnkit.scaled_dot_product_attention)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", ours):
        results = image_and_gradient()
    assert ours.call_args.args[0].shape == (2, 1, 70, 512)
    for a, b in zip(results, expected, strict=True):
        assert_near(a, b)
