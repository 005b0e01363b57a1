"""Turns an ONNX file into a graph.

`interpreter` runs the file on one image with PyTorch operators, from the tables in `arithmetic`, `arranging`, `layers`,
`resizing`, `quantised` and `fused`. That run is recorded like any module's. `simplifying` and `fusing` put back
together what the exporter took apart, `batching` makes the graph take any number of images, and `checking` compares
the answers.
"""
