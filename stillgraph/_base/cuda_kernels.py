"""The operators with no CUDA kernel, by the types that lack one. `make cuda-table` writes this."""

SOURCE = "the library of onnxruntime-gpu 1.32.0"
MISSING = {
    "": "Acos Acosh Asin Asinh Atan Atanh Celu Cosh Mish Sinh Tan",
    "int8 uint8 int16 int32 int64": "ArgMax ArgMin Pad",
    "float64": "Attention",
    "int8 uint8 int16": "Equal Greater GreaterOrEqual Less LessOrEqual",
    "int32 int64": "Gemm MatMul PRelu ReduceSumSquare",
    "float64 int8 int16": "NonZero",
    "int64": "ReduceL1 ReduceL2 ReduceMean ReduceProd",
    "bool": "ReduceMax ReduceMin",
    "int8 int16 int32 int64": "Relu",
    "bool int8 int16 int64": "Resize Upsample",
    "bool int8 int16": "Where",
}
