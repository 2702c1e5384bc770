"""Drops the channels that cannot matter: those that are constant, and those that nothing reads.

Training leaves many. A ReLU that never fires makes a constant, which the next layer can take into
its bias. The channels that only fed it are then read by nothing, and go too.

| Module | Its job |
|---|---|
| `couplings` | Which channels of a layer's tensors stand or fall together, and its weights |
| `bounds` | The least and the greatest value of each channel, for any input, in exact integers |
| `needs` | Which channels stay |
| `branches` | Their order, where a depthwise branch can then read fewer |
| `narrowing` | The layers without the rest |

Every channel that stays holds what the model says it does, bit for bit.
"""
