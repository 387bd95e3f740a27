"""Convolution as a product of the weights, read where they lie, and the patches of the images."""

from __future__ import annotations

import math
from dataclasses import dataclass

from framejit.compiler.cpu.builder import Int, LlvmValue, Type
from framejit.compiler.cpu.convolution import winograd
from framejit.compiler.cpu.convolution.patches import Window, as_words
from framejit.compiler.cpu.function import KernelFunction
from framejit.compiler.cpu.matmul.microkernels import FLOAT, WORD, Microkernel
from framejit.compiler.cpu.matmul.product import Blocking, Matrices, Resources, Shape, multiply_in_blocks
from framejit.compiler.cpu.nest import ceil_div
from framejit.compiler.cpu.templates.blocks import Matrix, scratch_bytes
from framejit.compiler.cpu.templates.call import EPILOGUE_PARAMETERS, TemplateCall, Tensor
from framejit.compiler.cpu.templates.work_sharing import counter_bytes


@dataclass(frozen=True)
class Convolution:
    """Convolves `[image, channel, *pixel]` with `[filter, channel, *tap]`, giving `[image, filter, pixel]`.

    Each filter is dense, with its channels outermost or innermost. For dot products of pairs they are innermost, and
    the images are `[image, pair of channels, *pixel, 2]`.
    """

    window: Window
    channels_last: bool
    winograd: bool
    kernel: Microkernel = FLOAT
    name: str = "convolution"

    def write(self, f: KernelFunction, call: TemplateCall) -> None:
        (images, weight), groups = call.inputs(f), self.window.groups
        if self.kernel.per_word > 1:
            images, (filter_count, channels, *taps) = as_words(images), weight.sizes
            weight = Tensor(WORD, weight.pointer, (filter_count, channels // 2, *taps), (weight.strides[0] // 2,))
        element, patches = images.element, self.window.patches(images, weight.sizes[2:], self.channels_last)
        pixels = math.prod(axis.outputs for axis in patches.axes[1:])
        shape = Shape(groups, weight.sizes[0] // groups, images.sizes[0] * pixels, math.prod(weight.sizes[1:]))
        filters = Matrices(Matrix(weight.element, weight.pointer, weight.strides[0]), shape.rows * weight.strides[0])
        blocking = Blocking.choose(f, element, shape, int(weight.element != element))
        private_bytes = scratch_bytes(element, *blocking.arrays(f, element))
        shared_bytes = counter_bytes(f)
        if self.winograd:
            plan = winograd.Plan.choose(f, patches, shape.rows)
            private_bytes = f.maximum(private_bytes, scratch_bytes(element, *plan.arrays(f, element)))
            shared_bytes += winograd.shared_bytes(f)
        private, shared = f.reserve(shape.work, private_bytes, shared_bytes)
        given = Resources(private, shared, _by_image(f, call, element, shape.rows))
        if self.winograd:
            first_try = given._replace(shared=f.offset(shared, counter_bytes(f)))
            f.return_if(winograd.try_convolve(f, filters.first, patches, plan, first_try, self.channels_last))
        multiply_in_blocks(f, filters, patches, shape, blocking, given, kernel=self.kernel)


def _by_image(f: KernelFunction, call: TemplateCall, element: Type, filters_in_group: Int) -> LlvmValue:
    """The epilogue for a product whose batches are groups, and whose columns run through all the images."""
    helper = f.helper(EPILOGUE_PARAMETERS)
    start, row_stride, group, first_row, row_stop, first, stop = helper.parameters
    filters, pixels = group * filters_in_group, call.space(helper)[2]
    with helper.loop(first // pixels, ceil_div(stop, pixels)) as image:
        origin = image.index * pixels
        columns = helper.maximum(first - origin, 0), helper.minimum(stop - origin, pixels)
        part = Matrix(element, start, row_stride).at(0, origin + columns[0] - first)
        call.write_epilogue(helper, part, image.index, filters + first_row, filters + row_stop, *columns)
    return helper.address
