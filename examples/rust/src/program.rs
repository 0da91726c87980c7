//! A bundle on a device: its weights and state, its pipelines, and the choice of a plan for each call.

use crate::launch::{Call, Gpu, HostTensor, Pipeline, Resident};
use crate::manifest::{Manifest, Number, Plan, Scope, element_bytes};
use anyhow::{Context, Result, bail, ensure};
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};
use std::collections::HashMap;
use std::path::Path;

pub enum Input {
    Tensor(HostTensor),
    Scalar(Number),
}

pub struct Program<'a> {
    gpu: &'a Gpu,
    manifest: &'a Manifest,
    folder: &'a Path,
    weights: HashMap<&'a str, Resident>,
    /// By the shader's file, for all plans.
    pipelines: HashMap<&'a str, Pipeline>,
    /// The results of each setup that has run, by the place of its plan.
    precomputed: HashMap<usize, HashMap<&'a str, Resident>>,
}

impl<'a> Program<'a> {
    /// Opens a bundle, whose shaders and weights are in `folder`, and uploads the weights.
    pub fn load(gpu: &'a Gpu, manifest: &'a Manifest, folder: &'a Path) -> Result<Self> {
        let (weights, pipelines, precomputed) = Default::default();
        let mut program = Self { gpu, manifest, folder, weights, pipelines, precomputed };
        gpu.watched(|| program.upload(&["weight", "state"]))?;
        Ok(program)
    }

    /// Gives the state the values that it was saved with.
    pub fn reset(&mut self) -> Result<()> {
        self.gpu.watched(|| self.upload(&["state"]))
    }

    fn upload(&mut self, roles: &[&str]) -> Result<()> {
        let Some(file) = &self.manifest.weights_file else { return Ok(()) };
        let (name, bytes) = (&file.name, read_member(self.folder, &file.name)?);
        let damaged = || format!("{name} is cut short or damaged");
        let (_, header) = SafeTensors::read_metadata(&bytes).with_context(damaged)?;
        let id = header.metadata().as_ref().and_then(|metadata| metadata.get("kgen.weights"));
        ensure!(id.is_none_or(|id| *id == file.id), "{name} holds the weights of another bundle");
        let tensors = SafeTensors::deserialize(&bytes).with_context(damaged)?;
        for weight in self.manifest.weights.iter().filter(|weight| roles.contains(&weight.role.as_str())) {
            let key = weight.key.as_ref().unwrap_or(&weight.name);
            let tensor = tensors.tensor(key).with_context(|| format!("{name} has no tensor {key}"))?;
            let has = format!("{:?}{:?}", tensor.dtype(), tensor.shape()).to_lowercase();
            let wanted = format!("{}{:?}", weight.dtype, weight.shape);
            ensure!(has == wanted, "{name} has {key} as {has}, and it must be {wanted}");
            let (starts, page) =
                (self.manifest.starts_of(&weight.name), self.manifest.baseline.limits.max_binding_bytes);
            self.weights.insert(&weight.name, self.gpu.keep(weight, tensor.data(), starts, page)?);
        }
        Ok(())
    }

    /// Gives the results, and updates the inputs that the kernel writes.
    pub fn run(&mut self, inputs: &mut [Input]) -> Result<Vec<HostTensor>> {
        self.gpu.watched(|| {
            let (place, mut call) = self.choose(inputs)?;
            let plan = call.plan;
            call.tensors.extend(self.weights.clone());
            call.tensors.extend(self.set_up(place, plan)?);
            call.run(self.build(plan)?)?;
            for (argument, input) in self.manifest.arguments.iter().zip(inputs) {
                if argument.written {
                    *input = Input::Tensor(call.read(&argument.name)?);
                }
            }
            plan.results.iter().map(|name| call.read(name)).collect()
        })
    }

    /// Prepares the nearest plan that takes the call, in typical sizes. If none does, it gives the nearest one's error.
    fn choose(&self, inputs: &[Input]) -> Result<(usize, Call<'a>)> {
        let (manifest, scope) = (self.manifest, bind_names(self.manifest, inputs)?);
        self.gpu.require(&manifest.baseline)?;
        let value = |name: &String| if let Ok(Number::Integer(n)) = scope.get(name) { n } else { 0 };
        let divides = |(name, multiple): (&String, &u64)| value(name).checked_rem((*multiple).into()) == Some(0);
        let octaves = |(name, n): (&String, &i64)| (value(name).max(1) as f64 / *n.max(&1) as f64).log2().abs();
        let distance = |plan: &Plan| plan.typical.iter().map(octaves).sum::<f64>();
        let mut plans: Vec<_> = manifest.variants.iter().chain([&manifest.baseline]).enumerate().collect();
        plans.retain(|(_, plan)| self.gpu.require(plan).is_ok() && plan.multiples.iter().all(divides));
        // A plan for one family of GPUs is right on any other, but may be slow there.
        plans.retain(|(_, plan)| plan.machine == manifest.baseline.machine);
        plans.sort_by(|(_, a), (_, b)| distance(a).total_cmp(&distance(b)));
        let mut arguments = Vec::new();
        for (argument, input) in manifest.arguments.iter().zip(inputs) {
            if let Input::Tensor(tensor) = input {
                arguments.push((argument.name.as_str(), tensor));
            }
        }
        let mut refusal = None;
        for (place, plan) in plans {
            match Call::new(self.gpu, plan, scope.clone(), &arguments) {
                Ok(call) => return Ok((place, call)),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        Err(refusal.context("no plan fits the call")?)
    }

    /// What a plan needs that depends on the weights alone. It is computed before the plan's first call.
    fn set_up(&mut self, place: usize, plan: &'a Plan) -> Result<HashMap<&'a str, Resident>> {
        let Some(setup) = &plan.setup else { return Ok(HashMap::new()) };
        if !self.precomputed.contains_key(&place) {
            let mut call = Call::new(self.gpu, setup, Scope::default(), &[])?;
            call.tensors.extend(self.weights.clone());
            call.run(self.build(setup)?)?;
            call.tensors.retain(|name, _| setup.results.iter().any(|result| result == name));
            self.precomputed.insert(place, call.tensors);
        }
        Ok(self.precomputed[&place].clone())
    }

    /// Builds those of a plan's shaders that have no pipeline yet, and gives all pipelines.
    fn build(&mut self, plan: &'a Plan) -> Result<&HashMap<&'a str, Pipeline>> {
        for dispatch in &plan.dispatches {
            if !self.pipelines.contains_key(dispatch.file.as_str()) {
                let code = read_shader(self.manifest, self.folder, &dispatch.file)?;
                self.pipelines.insert(&dispatch.file, self.gpu.build(dispatch, &self.manifest.target, code)?);
            }
        }
        Ok(&self.pipelines)
    }
}

fn read_member(folder: &Path, file: &str) -> Result<Vec<u8>> {
    ensure!(Path::new(file).file_name() == Some(file.as_ref()), "{file} is not beside the manifest");
    std::fs::read(folder.join(file)).with_context(|| format!("{file} is missing, or cannot be read"))
}

/// A shader's code, which must be what the manifest was written with. Text may have been saved in Windows' way.
fn read_shader(manifest: &Manifest, folder: &Path, file: &str) -> Result<Vec<u8>> {
    let mut code = read_member(folder, file)?;
    if manifest.target == "wgsl" {
        code = String::from_utf8(code)?.trim_start_matches('\u{feff}').replace("\r\n", "\n").into_bytes();
    }
    if let Some(digest) = manifest.sha256.get(file) {
        let found = format!("{:x}", Sha256::digest(&code));
        ensure!(found == *digest, "{file} is not the shader that its manifest was written with");
    }
    Ok(code)
}

fn bind_names(manifest: &Manifest, inputs: &[Input]) -> Result<Scope> {
    let (mut scope, signature) = (Scope::default(), &manifest.signature);
    ensure!(inputs.len() == manifest.arguments.len(), "the arguments must be {signature}");
    for (argument, input) in manifest.arguments.iter().zip(inputs) {
        let name = &argument.name;
        match (input, &argument.symbols) {
            (Input::Scalar(number), None) => {
                if let Some((low, high)) = argument.range {
                    let fits = matches!(number, Number::Integer(n) if (low.into()..=high.into()).contains(n));
                    ensure!(fits, "{name} must be an integer from {low} to {high}");
                }
                scope.0.insert(name.clone(), *number);
            }
            (Input::Tensor(tensor), Some(symbols))
                if tensor.dtype == argument.dtype && tensor.shape.len() == symbols.len() =>
            {
                let bytes = tensor.shape.iter().fold(element_bytes(&tensor.dtype)?, |a, b| b.saturating_mul(a));
                let given = tensor.data.len() as u64;
                ensure!(given == bytes, "{name} has {given} bytes, but its shape {:?} takes {bytes}", tensor.shape);
                scope.0.extend(symbols.iter().cloned().zip(tensor.shape.iter().map(|&n| Number::Integer(n.into()))));
            }
            _ => bail!("{name} does not fit the signature {signature}"),
        }
    }
    Ok(scope)
}
