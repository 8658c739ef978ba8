import ctypes

import gpupool
import numpy
import onnx
import onnxruntime

matrix, row = numpy.random.default_rng(1).random((2, 64, 64), "f4")
ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (64, 64))] for name in "xy"]
product = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
graph = onnx.helper.make_graph([product], "g", *ends, [onnx.numpy_helper.from_array(matrix, "w")])
onnx.save(onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 17)]), "model.onnx")

first, second = (shared_session("model.onnx", "onnx") for _ in range(2))
weights = first.weights
expected = onnxruntime.InferenceSession("model.onnx").run(None, {"x": row})
assert numpy.array_equal(first.run(None, {"x": row}), expected)

# The session reads the mapping itself, and no copy of it.
assert gpupool._mappings.locate(-1, weights["w"].data_ptr())
ctypes.memset(weights["w"].data_ptr(), 0, matrix.nbytes)
assert not numpy.any(first.run(None, {"x": row}))
assert numpy.array_equal(second.run(None, {"x": row}), expected)
