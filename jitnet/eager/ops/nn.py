"""Public neural network ops, with PyTorch's names. Images are channels-first."""

from jitnet.eager.ops.convert import operation
from jitnet.kernels import (
    activations,
    attention,
    contractions,
    convolution,
    detection,
    indexing,
    normalization,
    pooling,
    resampling,
)
from jitnet.kernels import pixel_shuffle as blocks

relu = operation(activations.relu)
relu6 = operation(activations.relu6)
leaky_relu = operation(activations.leaky_relu)
prelu = operation(activations.prelu)
elu = operation(activations.elu)
celu = operation(activations.celu)
selu = operation(activations.selu)
gelu = operation(activations.gelu)
glu = operation(activations.glu)
silu = operation(activations.silu)
mish = operation(activations.mish)
sigmoid = operation(activations.sigmoid)
logsigmoid = operation(activations.logsigmoid)
softplus = operation(activations.softplus)
softsign = operation(activations.softsign)
hardsigmoid = operation(activations.hardsigmoid)
hardswish = operation(activations.hardswish)
hardtanh = operation(activations.hardtanh)
threshold = operation(activations.threshold)
softmax = operation(activations.softmax)
log_softmax = operation(activations.log_softmax)

linear = operation(contractions.linear)
conv = operation(convolution.conv)
conv_transpose = operation(convolution.conv_transpose)

max_pool = operation(pooling.max_pool)
max_pool_with_indices = operation(pooling.max_pool_with_indices)
max_unpool = operation(pooling.max_unpool, "output_size")
avg_pool = operation(pooling.avg_pool)
lp_pool = operation(pooling.lp_pool)
adaptive_avg_pool = operation(pooling.adaptive_avg_pool)
adaptive_max_pool = operation(pooling.adaptive_max_pool)

batch_norm = operation(normalization.batch_norm)
layer_norm = operation(normalization.layer_norm)
rms_norm = operation(normalization.rms_norm)
instance_norm = operation(normalization.instance_norm)
group_norm = operation(normalization.group_norm)
local_response_norm = operation(normalization.local_response_norm)
normalize = operation(normalization.normalize)

scaled_dot_product_attention = operation(attention.scaled_dot_product_attention)
rotary_embedding = operation(attention.rotary_embedding)

embedding = operation(indexing.embedding)
one_hot = operation(indexing.one_hot, "num_classes")
interpolate = operation(resampling.interpolate, "size")
crop_and_resize = operation(detection.crop_and_resize)
nms = operation(detection.nms, "max_count")
pixel_shuffle = operation(blocks.pixel_shuffle)
pixel_unshuffle = operation(blocks.pixel_unshuffle)
channel_shuffle = operation(blocks.channel_shuffle)
depth_to_space = operation(blocks.depth_to_space)
space_to_depth = operation(blocks.space_to_depth)
space_to_batch = operation(blocks.space_to_batch)
batch_to_space = operation(blocks.batch_to_space)
