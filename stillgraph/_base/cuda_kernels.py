"""The operators with no CUDA kernel, by the types that lack one. `make cuda-table` writes this."""

SOURCE = "the library of onnxruntime-gpu 1.32.0"
MISSING = {
    "": "Acos Acosh AffineGrid Asin Asinh Atan Atanh BitCast BlackmanWindow Celu Col2Im ConvInteger Cosh "
    "CumProd DFT Det DynamicQuantizeLinear GlobalLpPool HammingWindow HannWindow Hardmax LpPool "
    "MaxRoiPool MaxUnpool Mean MeanVarianceNormalization MelWeightMatrix Multinomial Optional "
    "OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul RandomUniformLike RegexFullMatch "
    "STFT Sinh SplitToSequence StringConcat StringNormalizer StringSplit Tan TfIdfVectorizer Unique",
    "int8 uint8 int16 int32 int64": "ArgMax ArgMin Pad",
    "float64": "Attention LpNormalization",
    "int8 uint8 int16": "Equal Greater GreaterOrEqual Less LessOrEqual",
    "int32 int64": "Gemm MatMul PRelu ReduceSumSquare",
    "float64 int8 int16": "NonZero",
    "int64": "ReduceL1 ReduceL2 ReduceMean ReduceProd",
    "bool": "ReduceMax ReduceMin",
    "int8 int16 int32 int64": "Relu",
    "bool int8 int16 int64": "Resize Upsample",
    "bool int8 int16": "Where",
}
