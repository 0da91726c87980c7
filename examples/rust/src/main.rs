//! Launches any kgen bundle of WGSL or SPIR-V from its manifest, with no Python.

mod launch;
mod manifest;
mod program;
mod reports;

use anyhow::{Context, Result, bail, ensure};
use launch::{Gpu, HostTensor};
use manifest::{Argument, Manifest, Number};
use program::{Input, Program};
use std::fs;
use std::path::Path;

const USAGE: &str = "usage: kgen-host NAME.json OUTPUT_DIR ARGUMENT... [--then ARGUMENT... | --reset ARGUMENT...]...
A scalar is a number, true or false. A tensor is FILE:SHAPE, such as a.bin:2x3: raw, row-major, little-endian elements.
--then makes another call, on the state that the last one left, and --reset makes one on the state as it was saved.
The results of the last call are written.";

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let [path, output, rest @ ..] = &words[..] else { bail!(USAGE) };
    let (path, output) = (Path::new(path), Path::new(output));
    let text = fs::read_to_string(path).map_err(anyhow::Error::from);
    let manifest = text.and_then(|text| Manifest::parse(&text)).with_context(|| format!("cannot open {path:?}"))?;

    let gpu = Gpu::open()?;
    eprintln!("{} on {}", manifest.name, gpu.info.name);
    let mut program = Program::load(&gpu, &manifest, path.parent().unwrap_or(path))?;
    let (mut inputs, mut results) = (Vec::new(), Vec::new());
    for (number, calls) in rest.split(|word| word == "--reset").enumerate() {
        if number > 0 {
            program.reset()?;
        }
        for texts in calls.split(|word| word == "--then") {
            inputs = read_inputs(&manifest, texts)?;
            results = program.run(&mut inputs)?;
        }
    }

    fs::create_dir_all(output)?;
    for (number, tensor) in results.iter().enumerate() {
        write(output, &format!("result{number}.bin"), tensor)?;
    }
    for (number, input) in inputs.iter().enumerate() {
        if let (true, Input::Tensor(tensor)) = (manifest.arguments[number].written, input) {
            write(output, &format!("argument{number}.bin"), tensor)?;
        }
    }
    Ok(())
}

fn read_inputs(manifest: &Manifest, texts: &[String]) -> Result<Vec<Input>> {
    ensure!(texts.len() == manifest.arguments.len(), "{} takes {}\n{USAGE}", manifest.name, manifest.signature);
    let pairs = manifest.arguments.iter().zip(texts);
    pairs
        .map(|(each, text)| read(each, text).with_context(|| format!("cannot read {} from {text}", each.name)))
        .collect()
}

fn read(argument: &Argument, text: &str) -> Result<Input> {
    if argument.symbols.is_some() {
        let (file, extents) = text.rsplit_once(':').context("a tensor is FILE:SHAPE")?;
        let shape = extents.split_terminator('x').map(str::parse).collect::<Result<_, _>>()?;
        return Ok(Input::Tensor(HostTensor { dtype: argument.dtype.clone(), shape, data: fs::read(file)? }));
    }
    Ok(Input::Scalar(match argument.dtype.as_str() {
        "bool" => Number::Integer(text.parse::<bool>()?.into()),
        "f32" | "f16" | "bf16" => Number::Float(text.parse()?),
        _ => Number::Integer(text.parse()?),
    }))
}

fn write(folder: &Path, file: &str, tensor: &HostTensor) -> Result<()> {
    fs::write(folder.join(file), &tensor.data)?;
    println!("{file} {} {:?}", tensor.dtype, tensor.shape);
    Ok(())
}
