// Errors, element types, and the values of a manifest's expressions.

export class ShapeError extends Error { name = "ShapeError"; }
export class BoundsError extends Error { name = "BoundsError"; }
export class DeviceError extends Error { name = "DeviceError"; }
export class WeightsError extends Error { name = "WeightsError"; }

const ERRORS = {shape: ShapeError, bounds: BoundsError, assert: Error, device: DeviceError, weights: WeightsError};

/** Makes the error for one of the manifest's checks or faults. */
function failure({error, remedy, source}, message) {
  return new ERRORS[error]([`${MANIFEST.name}: ${message}`, source, remedy].filter(Boolean).join("\n  "));
}
const shapeError = (message) => failure({error: "shape"}, message);
const deviceError = (message) => failure({error: "device"}, message);

const ARRAYS = {
  f32: Float32Array, f16: Uint16Array, bf16: Uint16Array, i32: Int32Array, u32: Uint32Array,
  i16: Int16Array, u16: Uint16Array, i8: Int8Array, u8: Uint8Array, bool: Uint8Array,
};
const ALSO_ACCEPTED = {f16: "Float16Array", u8: "Uint8ClampedArray"};
const INTEGERS = {
  i32: [-(2 ** 31), 2 ** 31 - 1], u32: [0, 2 ** 32 - 1], i16: [-32768, 32767], u16: [0, 65535],
  i8: [-128, 127], u8: [0, 255],
};
const SETTERS = {f32: "setFloat32", i32: "setInt32", u32: "setUint32"};

const floorMod = (a, b) => (a % b !== 0 && a < 0 !== b < 0 ? (a % b) + b : a % b);
// The operators of index expressions, in which nothing wraps.
const OPERATORS = {
  "+": (...terms) => terms.reduce((a, b) => a + b),
  "*": (...factors) => factors.reduce((a, b) => a * b),
  "//": (a, b) => (b ? Math.floor(a / b) : 0),
  "%": (a, b) => (b ? floorMod(a, b) : 0),
  min: Math.min,
  max: Math.max,
};
// The ops of typed values, and those that differ for integers.
const OPS = {
  add: (a, b) => a + b, sub: (a, b) => a - b, mul: (a, b) => a * b, div: (a, b) => a / b,
  floordiv: (a, b) => Math.floor(a / b), mod: floorMod, pow: (a, b) => (a === 1 ? 1 : a ** b),
  neg: (a) => -a, abs: Math.abs, minimum: Math.min, maximum: Math.max,
  lt: (a, b) => a < b, le: (a, b) => a <= b, eq: (a, b) => a === b, ne: (a, b) => a !== b,
  and: (a, b) => a & b, or: (a, b) => a | b, xor: (a, b) => a ^ b, not: (a) => !a, where: (c, a, b) => (c ? a : b),
  floor: Math.floor, ceil: Math.ceil, sqrt: Math.sqrt,
  isnan: Number.isNaN, isinf: (a) => Math.abs(a) === Infinity, isfinite: Number.isFinite, cast: (a) => a,
};
const INTEGER_OPS = {
  mul: Math.imul, floordiv: OPERATORS["//"], mod: OPERATORS["%"], not: (a) => ~a,
  shl: (a, n) => (n >= 0 && n < 32 ? a << n : 0),
  shr: (a, n) => Math.floor(a / 2 ** (n >= 0 && n < 32 ? n : 32)),
  pow(base, exponent) {
    if (exponent < 0) return Math.abs(base) === 1 ? base ** (exponent & 1) : 0;
    let result = 1;
    for (; exponent; exponent >>>= 1, base = Math.imul(base, base)) if (exponent & 1) result = Math.imul(result, base);
    return result;
  },
};

/** A number as a value of `type`. Integers wrap, and floats saturate. A bool is 0 or 1. */
function convert(number, type, isFloat = false) {
  if (type === "bool") return Number(Number(number) !== 0);
  if (isFloat && INTEGERS[type]) number = Math.min(Math.max(number, INTEGERS[type][0]), INTEGERS[type][1]);
  return ARRAYS[type].of(number)[0];
}

/** The values of the names that a plan's expressions read. An unbound one is NaN, which passes no comparison. */
class Scope {
  numbers = new Map();
  floats = new Set();

  read(name, type) {
    return convert(this.numbers.get(name), type, this.floats.has(name));
  }

  evaluate(value) {
    if (typeof value === "number") return value;
    if (typeof value === "string") return this.numbers.get(value) ?? NaN;
    if (Array.isArray(value)) return OPERATORS[value[0]](...value.slice(1).map((each) => this.evaluate(each)));
    if (value.op === "const") return {"inf": Infinity, "-inf": -Infinity}[value.value] ?? Number(value.value);
    if (value.op === "scalar") return this.read(value.name, value.type);
    const apply = (INTEGERS[value.type] && INTEGER_OPS[value.op]) || OPS[value.op];
    const result = apply(...value.args.map((each) => this.evaluate(each)));
    return convert(result, value.type, value.op === "cast" && value.args[0].type === "f32");
  }
}
