import onnx
import onnxruntime


def fused(model, folder):
    """The operators that ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 4
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return sorted(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)
