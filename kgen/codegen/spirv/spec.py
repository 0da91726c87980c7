"""The numbers that the SPIR-V specification gives its names. Plain classes, since enums are slow to read."""


class Op:
    """Opcodes of instructions."""

    Name = 5
    Extension = 10
    ExtInstImport = 11
    ExtInst = 12
    MemoryModel = 14
    EntryPoint = 15
    ExecutionMode = 16
    Capability = 17
    TypeVoid = 19
    TypeBool = 20
    TypeInt = 21
    TypeFloat = 22
    TypeVector = 23
    TypeArray = 28
    TypeRuntimeArray = 29
    TypeStruct = 30
    TypePointer = 32
    TypeFunction = 33
    ConstantTrue = 41
    ConstantFalse = 42
    Constant = 43
    ConstantNull = 46
    Function = 54
    FunctionEnd = 56
    Variable = 59
    Load = 61
    Store = 62
    AccessChain = 65
    Decorate = 71
    MemberDecorate = 72
    CompositeConstruct = 80
    CompositeExtract = 81
    CompositeInsert = 82
    ConvertFToU = 109
    ConvertFToS = 110
    ConvertSToF = 111
    ConvertUToF = 112
    UConvert = 113
    SConvert = 114
    FConvert = 115
    ConvertUToPtr = 120
    Bitcast = 124
    SNegate = 126
    FNegate = 127
    IAdd = 128
    FAdd = 129
    ISub = 130
    FSub = 131
    IMul = 132
    FMul = 133
    UDiv = 134
    FDiv = 136
    UMod = 137
    LogicalEqual = 164
    LogicalNotEqual = 165
    LogicalOr = 166
    LogicalAnd = 167
    LogicalNot = 168
    Select = 169
    IEqual = 170
    INotEqual = 171
    ULessThan = 176
    SLessThan = 177
    ULessThanEqual = 178
    SLessThanEqual = 179
    FOrdEqual = 180
    FUnordNotEqual = 183
    FOrdLessThan = 184
    FOrdLessThanEqual = 188
    ShiftRightLogical = 194
    ShiftRightArithmetic = 195
    ShiftLeftLogical = 196
    BitwiseOr = 197
    BitwiseXor = 198
    BitwiseAnd = 199
    Not = 200
    BitCount = 205
    ControlBarrier = 224
    AtomicLoad = 227
    AtomicStore = 228
    AtomicExchange = 229
    AtomicCompareExchange = 230
    AtomicIAdd = 234
    AtomicSMin = 236
    AtomicUMin = 237
    AtomicSMax = 238
    AtomicUMax = 239
    AtomicAnd = 240
    AtomicOr = 241
    AtomicXor = 242
    Phi = 245
    LoopMerge = 246
    SelectionMerge = 247
    Label = 248
    Branch = 249
    BranchConditional = 250
    Return = 253
    GroupNonUniformShuffleXor = 346
    TypeCooperativeMatrixKHR = 4456
    CooperativeMatrixLoadKHR = 4457
    CooperativeMatrixStoreKHR = 4458
    CooperativeMatrixMulAddKHR = 4459
    AtomicFAddEXT = 6035


class Capability:
    """What a module declares that it needs of the device."""

    Shader = 1
    Float16 = 9
    Int64 = 11
    Int16 = 22
    Int8 = 39
    GroupNonUniform = 61
    GroupNonUniformShuffle = 65
    StorageBuffer16BitAccess = 4433
    StorageBuffer8BitAccess = 4448
    SignedZeroInfNanPreserve = 4466
    RoundingModeRTE = 4467
    BFloat16TypeKHR = 5116
    BFloat16CooperativeMatrixKHR = 5118
    VulkanMemoryModel = 5345
    PhysicalStorageBufferAddresses = 5347
    CooperativeMatrixKHR = 6022
    AtomicFloat32AddEXT = 6033


class Decoration:
    """Properties that are attached to an id, or to a member of a structure."""

    Block = 2
    ArrayStride = 6
    BuiltIn = 11
    Restrict = 19
    Coherent = 23
    NonWritable = 24
    Binding = 33
    DescriptorSet = 34
    Offset = 35
    NoContraction = 42


class StorageClass:
    """Storage classes: the kinds of memory that a pointer may point into."""

    Input = 1
    Uniform = 2
    Workgroup = 4
    Function = 7
    PushConstant = 9
    StorageBuffer = 12
    PhysicalStorageBuffer = 5349


class BuiltIn:
    """Inputs that the device gives each thread."""

    NumWorkgroups = 24
    WorkgroupId = 26
    LocalInvocationIndex = 29
    SubgroupSize = 36
    SubgroupLocalInvocationId = 41


class LoopControl:
    """Hints on a loop."""

    DontUnroll = 2


class ThreadScope:
    """The sets of threads that a barrier, an atomic or a matrix spans."""

    Device = 1
    Workgroup = 2
    Subgroup = 3
    QueueFamily = 5


class Semantics:
    """Bits that say which memory a barrier orders, and how."""

    AcquireRelease = 0x8
    UniformMemory = 0x40
    WorkgroupMemory = 0x100


class MemoryOperand:
    """Bits of the memory operand of a load or store."""

    Aligned = 0x2
    MakePointerAvailable = 0x8
    MakePointerVisible = 0x10
    NonPrivatePointer = 0x20


class Mode:
    """Execution modes of the entry point."""

    LocalSize = 17
    SignedZeroInfNanPreserve = 4461
    RoundingModeRTE = 4462


class ExecutionModel:
    """Execution models: the kinds of shader."""

    GLCompute = 5


class Addressing:
    """Addressing models: whether pointers may be made from numbers."""

    Logical = 0
    PhysicalStorageBuffer64 = 5348


class MemoryModel:
    """Memory models: the rules by which threads see each other's writes."""

    GLSL450 = 1
    Vulkan = 3


class Glsl:
    """The instruction set GLSL.std.450."""

    RoundEven = 2
    Trunc = 3
    FAbs = 4
    SAbs = 5
    Floor = 8
    Ceil = 9
    Sin = 13
    Cos = 14
    Exp = 27
    Log = 28
    Exp2 = 29
    Log2 = 30
    Sqrt = 31
    InverseSqrt = 32
    FMin = 37
    UMin = 38
    SMin = 39
    FMax = 40
    UMax = 41
    SMax = 42
    Fma = 50
    UnpackHalf2x16 = 62
    FindUMsb = 75
