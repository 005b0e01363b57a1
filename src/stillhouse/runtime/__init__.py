"""Where the student will run: ONNX files, int8 and timing."""
