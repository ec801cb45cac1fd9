"""The images and the model that the benchmark cases share."""

from functools import cached_property
from itertools import islice

import torch

from clod_torch import CLOD, read_image
from clod_torch.io.images import list_images, read_image_size
from clod_torch.structures import ImageSize

IMAGE_SIZE = ImageSize(375, 500)  # the most frequent size in VOC2007
IMAGE_COUNT = 8


class BenchmarkInputs:
    """The last images of `image_directory`, and the model, on `device`."""

    def __init__(self, image_directory, model_directory, other_model_directories, device):
        self.device = device
        self.image_paths = list_images(image_directory)[::-1]
        self.model_directory = model_directory
        self.other_model_directories = other_model_directories
        self.model = CLOD.load(model_directory).to(device)
        paths = (path for path in self.image_paths if read_image_size(path) == IMAGE_SIZE)
        self.images = torch.stack([self.load_image(path) for path in islice(paths, IMAGE_COUNT)])
        torch.manual_seed(0)

    def load_image(self, path):
        return read_image(path).to(self.device)

    @cached_property
    def batches(self):
        """Batches [B, 3, H, W] of small, typical and large images, by description."""
        crops = self.images[..., :120, :160].contiguous()
        mosaic = torch.cat([torch.cat(list(row), 2) for row in self.images.split(4)], 1)
        return {
            f"{len(batch)} of {batch.shape[3]} x {batch.shape[2]}": batch
            for batch in (crops, self.images, mosaic[None])
        }
