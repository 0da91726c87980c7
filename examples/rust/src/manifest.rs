//! The fields of a manifest of version 1 to 3 that a host needs, and the values of its expressions.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet, HashMap};

#[derive(Deserialize)]
pub struct Manifest {
    pub name: String,
    pub target: String,
    pub signature: String,
    pub arguments: Vec<Argument>,
    /// The digest of each shader file. Older manifests have none.
    #[serde(default)]
    pub sha256: HashMap<String, String>,
    #[serde(default)]
    pub weights: Vec<Weight>,
    pub weights_file: Option<WeightsFile>,
    pub variants: Vec<Plan>,
    #[serde(flatten)]
    pub baseline: Plan,
}

/// A tensor that stays on the device. One whose role is "state" is written by the calls.
#[derive(Deserialize)]
pub struct Weight {
    pub name: String,
    /// Its name in the file, if that differs.
    pub key: Option<String>,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub role: String,
}

#[derive(Deserialize)]
pub struct WeightsFile {
    pub name: String,
    pub id: String,
}

#[derive(Deserialize)]
pub struct Argument {
    pub name: String,
    pub dtype: String,
    /// None for a scalar.
    pub symbols: Option<Vec<String>>,
    pub range: Option<(i64, i64)>,
    #[serde(default)]
    pub written: bool,
}

#[derive(Deserialize)]
pub struct Plan {
    #[serde(default)]
    pub multiples: HashMap<String, u64>,
    #[serde(default)]
    pub typical: BTreeMap<String, i64>,
    /// Runs once, on the weights alone. This plan binds its results.
    pub setup: Option<Box<Plan>>,
    /// The family of GPUs that it was scheduled for.
    pub machine: Option<String>,
    pub features: Vec<String>,
    pub limits: Limits,
    pub values: Vec<Named>,
    pub checks: Vec<Check>,
    pub ranges: Vec<Value>,
    pub tensors: Vec<Tensor>,
    pub results: Vec<String>,
    pub flag: Option<Flag>,
    pub dispatches: Vec<Dispatch>,
    pub steps: Vec<Step>,
}

#[derive(Deserialize)]
pub struct Limits {
    pub threads: u32,
    pub shared_bytes: u32,
    pub bindings: u32,
    pub subgroup_width: Option<u32>,
    pub max_groups: u32,
    pub max_binding_bytes: u64,
    pub max_elements: u64,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
    pub value: Value,
}

#[derive(Deserialize)]
pub struct Check {
    pub condition: Value,
    pub message: String,
    pub shown: Vec<Value>,
}

#[derive(Deserialize)]
pub struct Tensor {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<Value>,
}

#[derive(Deserialize)]
pub struct Flag {
    pub tensor: String,
    pub base: String,
    pub faults: Vec<Fault>,
}

#[derive(Deserialize)]
pub struct Fault {
    pub message: String,
    pub record: Option<Record>,
}

#[derive(Deserialize)]
pub struct Record {
    pub template: String,
    pub types: Vec<String>,
    pub axes: Vec<String>,
}

#[derive(Deserialize)]
pub struct Dispatch {
    pub file: String,
    pub entry_point: String,
    pub bindings: Vec<Binding>,
    pub uniforms: Option<Uniforms>,
    pub grid: [Value; 2],
}

#[derive(Deserialize)]
pub struct Binding {
    pub binding: u32,
    pub tensor: String,
    pub first_byte: u64,
    /// The name of a value. The binding starts that many bytes after `first_byte`.
    pub offset: Option<Value>,
    pub access: String,
}

#[derive(Deserialize)]
pub struct Uniforms {
    pub binding: u32,
    pub size: u16,
    pub fields: Vec<Field>,
}

#[derive(Deserialize)]
pub struct Field {
    pub name: String,
    pub r#type: String,
    pub offset: u16,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum Step {
    Launch { dispatch: usize },
    Repeat { counter: String, start: Value, stop: Value, step: std::num::NonZeroI64, steps: Vec<Step> },
}

impl Manifest {
    /// The bytes at which the bindings of a tensor start, in any plan.
    pub fn starts_of(&self, tensor: &str) -> BTreeSet<u64> {
        let plans = self.variants.iter().chain([&self.baseline]);
        let dispatches =
            plans.flat_map(|plan| plan.setup.as_deref().into_iter().chain([plan])).flat_map(|p| &p.dispatches);
        let bindings = dispatches.flat_map(|dispatch| &dispatch.bindings);
        bindings.filter(|each| each.tensor == tensor).map(|each| each.first_byte).collect()
    }

    pub fn parse(text: &str) -> Result<Self> {
        let json: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(json["format"] == "kgen-plan", "it is no kgen manifest");
        ensure!(
            matches!(json["version"].as_u64(), Some(1..=3)),
            "it has version {}, and this host reads 3",
            json["version"]
        );
        Ok(serde_json::from_value(json)?)
    }
}

pub fn element_bytes(dtype: &str) -> Result<u64> {
    Ok(match dtype {
        "i64" => 8,
        "f32" | "i32" | "u32" => 4,
        "f16" | "bf16" | "i16" | "u16" => 2,
        "i8" | "u8" | "bool" => 1,
        _ => bail!("there is no type {dtype}"),
    })
}

/// The value of a scalar or an expression. A bool is the integer 0 or 1.
#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Float(f32),
}
use Number::{Float, Integer};

impl Number {
    /// Converts it to a type. Integers wrap, and floats truncate and saturate.
    fn to(self, dtype: &str) -> Result<Self> {
        macro_rules! cast {
            ($type:ty) => {
                match self {
                    Integer(n) => n as $type,
                    Float(x) => x as $type,
                }
            };
        }
        Ok(match dtype {
            "f32" => Float(cast!(f32)),
            "bool" => Integer((cast!(f32) != 0.0).into()),
            "i64" => Integer(cast!(i64).into()),
            "i32" => Integer(cast!(i32).into()),
            "u32" => Integer(cast!(u32).into()),
            "i16" => Integer(cast!(i16).into()),
            "u16" => Integer(cast!(u16).into()),
            "i8" => Integer(cast!(i8).into()),
            "u8" => Integer(cast!(u8).into()),
            _ => bail!("a host has no values of type {dtype}"),
        })
    }

    pub fn bytes(self, dtype: &str) -> Result<Vec<u8>> {
        Ok(match self.to(dtype)? {
            Integer(n) => n.to_le_bytes()[..element_bytes(dtype)? as usize].to_vec(),
            Float(x) => x.to_le_bytes().to_vec(),
        })
    }
}

/// The extents, scalars and counters that are known, by name.
#[derive(Clone, Default)]
pub struct Scope(pub HashMap<String, Number>);

impl Scope {
    pub fn get(&self, name: &str) -> Result<Number> {
        self.0.get(name).copied().with_context(|| format!("nothing gives {name} a value"))
    }

    pub fn integer(&self, value: &Value) -> Result<i128> {
        match self.evaluate(value)? {
            Integer(n) => Ok(n),
            Float(_) => bail!("{value} is no integer"),
        }
    }

    pub fn evaluate(&self, value: &Value) -> Result<Number> {
        let unknown = || format!("cannot evaluate {value}");
        match value {
            Value::Number(n) => Ok(Integer(n.as_i64().with_context(unknown)?.into())),
            Value::String(name) => self.get(name),
            Value::Array(items) => {
                let (operator, operands) = items.split_first().with_context(unknown)?;
                let operands = operands.iter().map(|each| self.integer(each)).collect::<Result<Vec<_>>>()?;
                Ok(Integer(match (operator.as_str().unwrap_or(""), &operands[..]) {
                    ("+", _) => operands.iter().fold(0, |a, b| b.saturating_add(a)),
                    ("*", _) => operands.iter().fold(1, |a, b| b.saturating_mul(a)),
                    ("//", &[a, b]) => floor_divide(a, b).0,
                    ("%", &[a, b]) => floor_divide(a, b).1,
                    ("min", &[a, b]) => a.min(b),
                    ("max", &[a, b]) => a.max(b),
                    _ => bail!(unknown()),
                }))
            }
            _ => {
                let (op, dtype) = (value["op"].as_str().unwrap_or(""), value["type"].as_str().unwrap_or(""));
                let result = match (op, &value["value"]) {
                    ("const", Value::Bool(flag)) => Integer((*flag).into()),
                    ("const", Value::String(text)) => Float(text.parse()?),
                    ("const", Value::Number(n)) if dtype == "f32" => Float(n.as_f64().with_context(unknown)? as f32),
                    ("const", number) => self.evaluate(number)?,
                    ("scalar", _) => self.get(value["name"].as_str().with_context(unknown)?)?,
                    _ => {
                        let args = value["args"].as_array().with_context(unknown)?.iter();
                        let args = args.map(|each| self.evaluate(each)).collect::<Result<Vec<_>>>()?;
                        apply(op, dtype, &args).with_context(unknown)?
                    }
                };
                result.to(dtype)
            }
        }
    }

    pub fn enforce(&self, check: &Check) -> Result<()> {
        if self.integer(&check.condition)? != 0 {
            return Ok(());
        }
        let mut parts: Vec<String> = check.message.split("{{").map(String::from).collect();
        for (place, value) in check.shown.iter().enumerate() {
            let shown = match self.evaluate(value)? {
                Integer(n) => n.to_string(),
                Float(x) => x.to_string(),
            };
            parts.iter_mut().for_each(|part| *part = part.replace(&format!("{{{place}}}"), &shown));
        }
        bail!(parts.join("{").replace("}}", "}"))
    }
}

fn floor_divide(a: i128, b: i128) -> (i128, i128) {
    match a.checked_rem(b) {
        None => (0, 0),
        Some(rest) if rest != 0 && (rest < 0) != (b < 0) => (a / b - 1, rest + b),
        Some(rest) => (a / b, rest),
    }
}

fn compare<T: PartialOrd>(op: &str, a: T, b: T) -> Option<i128> {
    [("lt", a < b), ("le", a <= b), ("eq", a == b), ("ne", a != b)]
        .into_iter()
        .find_map(|(name, holds)| (name == op).then_some(holds.into()))
}

fn apply(op: &str, dtype: &str, args: &[Number]) -> Option<Number> {
    Some(match (op, args) {
        ("cast", &[a]) => a,
        ("where", &[Integer(condition), a, b]) => [a, b][usize::from(condition == 0)],
        ("not", &[Integer(a)]) => Integer(if dtype == "bool" { 1 - a } else { !a }),
        ("neg", &[Integer(a)]) => Integer(-a),
        ("abs", &[Integer(a)]) => Integer(a.abs()),
        (_, &[Integer(a), Integer(b)]) => Integer(match op {
            "add" => a.wrapping_add(b),
            "sub" => a.wrapping_sub(b),
            "mul" => a.wrapping_mul(b),
            "floordiv" => floor_divide(a, b).0,
            "mod" => floor_divide(a, b).1,
            "pow" if b < 0 => a.pow(u32::from(b & 1 == 1)) * i128::from(a.abs() == 1),
            "pow" => a.wrapping_pow(b as u32),
            "minimum" => a.min(b),
            "maximum" => a.max(b),
            "and" => a & b,
            "or" => a | b,
            "xor" => a ^ b,
            "shl" => a << (b as u32).min(32),
            "shr" => a >> (b as u32).min(32),
            _ => compare(op, a, b)?,
        }),
        (_, &[Float(a), Float(b)]) => Float(match op {
            "add" => a + b,
            "sub" => a - b,
            "mul" => a * b,
            "div" => a / b,
            "floordiv" => (f64::from(a) / f64::from(b)).floor() as f32,
            "mod" if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
            "mod" => a % b,
            "pow" => a.powf(b),
            "minimum" | "maximum" if a.is_nan() || b.is_nan() => f32::NAN,
            "minimum" => a.min(b),
            "maximum" => a.max(b),
            _ => return compare(op, a, b).map(Integer),
        }),
        ("neg", &[Float(a)]) => Float(-a),
        ("abs", &[Float(a)]) => Float(a.abs()),
        ("floor", &[Float(a)]) => Float(a.floor()),
        ("ceil", &[Float(a)]) => Float(a.ceil()),
        ("sqrt", &[Float(a)]) => Float(a.sqrt()),
        ("isnan", &[Float(a)]) => Integer(a.is_nan().into()),
        ("isinf", &[Float(a)]) => Integer(a.is_infinite().into()),
        ("isfinite", &[Float(a)]) => Integer(a.is_finite().into()),
        _ => return None,
    })
}
