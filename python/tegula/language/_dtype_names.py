"""The element types by name. Several hide built-in names, so nothing else lives here."""

from tegula.language._dtype import DType as _DType

dtype = _DType
DataType = _DType

bool = _DType("bool")
int4 = _DType("int4")
int8 = _DType("int8")
int16 = _DType("int16")
int32 = _DType("int32")
int64 = _DType("int64")
uint4 = _DType("uint4")
uint8 = _DType("uint8")
uint16 = _DType("uint16")
uint32 = _DType("uint32")
uint64 = _DType("uint64")
float4_e2m1fn = _DType("float4_e2m1fn")
float8_e4m3 = _DType("float8_e4m3")
float8_e4m3fn = _DType("float8_e4m3fn")
float8_e5m2 = _DType("float8_e5m2")
float8_e8m0fnu = _DType("float8_e8m0fnu")
float8_e4m3fnuz = _DType("float8_e4m3fnuz")
float8_e5m2fnuz = _DType("float8_e5m2fnuz")
float16 = _DType("float16")
bfloat16 = _DType("bfloat16")
float32 = _DType("float32")
tfloat32 = _DType("tfloat32")
float64 = _DType("float64")
half = _DType("half")
float = _DType("float")
double = _DType("double")
short = _DType("short")
int = _DType("int")
uint = _DType("uint")
long = _DType("long")
ptr = _DType("ptr")
handle = ptr
