//! Launches a manifest's plan on a wgpu device.

use crate::manifest::{Dispatch, Number, Plan, Scope, Step, Weight, element_bytes};
use crate::reports::{DETAILED, FLAG_WORDS, report};
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;
use wgpu::util::{BufferInitDescriptor, DeviceExt};
use wgpu::{BufferBindingType, BufferUsages, Features};

/// The longest that one launch or one read may take. Past it, the driver has most likely hung.
const DEADLINE: Duration = Duration::from_secs(120);

/// A tensor on the host. Its elements are row-major and little-endian.
#[derive(Clone)]
pub struct HostTensor {
    pub dtype: String,
    pub shape: Vec<u64>,
    pub data: Vec<u8>,
}

pub type Pipeline = (wgpu::BindGroupLayout, wgpu::ComputePipeline);

/// A wgpu device with its queue.
pub struct Gpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// The most bytes of a weight or a state in one buffer.
    most_kept: u64,
    pub info: wgpu::AdapterInfo,
}

/// A tensor on the device.
#[derive(Clone)]
pub struct Resident {
    dtype: String,
    shape: Vec<u64>,
    bytes: u64,
    /// Its buffers, each with the byte of the tensor at which it starts. Only a large weight or state has several.
    parts: Vec<(u64, wgpu::Buffer)>,
}

/// A plan with the values of its names, and its tensors.
pub struct Call<'a> {
    gpu: &'a Gpu,
    pub plan: &'a Plan,
    scope: Scope,
    pub tensors: HashMap<&'a str, Resident>,
    /// Each launch is a submission of its own, which keeps them all short of the driver's watchdog.
    submissions: Vec<wgpu::SubmissionIndex>,
}

impl Gpu {
    /// Waits for one submission, or for them all.
    fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index, timeout: Some(DEADLINE) };
        self.device.poll(wait).context("the GPU did not finish its work")?;
        Ok(())
    }

    pub fn open() -> Result<Self> {
        let instance = wgpu::Instance::default();
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let options = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        let adapter = pollster::block_on(instance.request_adapter(&options))?;
        let most_kept = match std::env::var("KGEN_MAX_BUFFER_BYTES") {
            Ok(most) => most.parse().context("KGEN_MAX_BUFFER_BYTES is no number of bytes")?,
            Err(_) => adapter.limits().max_buffer_size,
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features() & (Features::SUBGROUP | Features::SHADER_INT64),
            required_limits: adapter.limits(),
            ..Default::default()
        }))?;
        Ok(Self { device, queue, most_kept, info: adapter.get_info() })
    }

    /// Fails if the device lacks a feature or a limit that the plan needs.
    pub fn require(&self, plan: &Plan) -> Result<()> {
        for feature in &plan.features {
            let needed = match feature.as_str() {
                "subgroups" => Features::SUBGROUP,
                "i64" => Features::SHADER_INT64,
                _ => bail!("wgpu lacks the feature {feature}"),
            };
            ensure!(self.device.features().contains(needed), "the device lacks the feature {feature}");
        }
        let (has, needs) = (self.device.limits(), &plan.limits);
        let threads = has.max_compute_invocations_per_workgroup.min(has.max_compute_workgroup_size_x);
        for (what, need, most) in [
            ("threads in a workgroup", needs.threads, threads),
            ("bytes of shared memory", needs.shared_bytes, has.max_compute_workgroup_storage_size),
            ("bindings", needs.bindings, has.max_storage_buffers_per_shader_stage),
            ("lanes in a subgroup", needs.subgroup_width.unwrap_or(0), self.info.subgroup_min_size),
        ] {
            ensure!(need <= most, "the plan needs {need} {what}, and the device has {most}");
        }
        plan.setup.iter().try_for_each(|setup| self.require(setup))
    }

    /// Gives the outcome of `work`, or what the device objected to while it ran.
    pub fn watched<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let filters = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let mut outcome = work();
        for scope in scopes.into_iter().rev() {
            if let Some(error) = pollster::block_on(scope.pop()) {
                outcome = Err(anyhow::anyhow!("{error}"));
            }
        }
        outcome
    }

    /// Makes a tensor on the device. wgpu fills what `data` does not cover with zeros.
    pub fn allocate(&self, dtype: &str, shape: Vec<u64>, data: &[u8]) -> Result<Resident> {
        let bytes = shape.iter().fold(element_bytes(dtype)?, |a, b| b.saturating_mul(a));
        Ok(Resident { dtype: dtype.into(), shape, bytes, parts: vec![(0, self.buffer(bytes, data))] })
    }

    /// Uploads a weight or a state. If it is larger than a buffer may be, it is split so that each of its
    /// bindings, which have at most `page` bytes from each of `starts` on, lies within a part.
    pub fn keep(&self, weight: &Weight, data: &[u8], starts: BTreeSet<u64>, page: u64) -> Result<Resident> {
        let (bytes, most) = (data.len() as u64, self.most_kept);
        if bytes <= most {
            return self.allocate(&weight.dtype, weight.shape.clone(), data);
        }
        let mut spans: Vec<Range<u64>> = Vec::new();
        for &start in starts.range(..bytes) {
            let end = bytes.min(start + page);
            match spans.last_mut() {
                Some(last) if end - last.start <= most => last.end = end,
                last => {
                    // The parts of a weight may overlap, but a byte of state must be in only one.
                    let is_copied = weight.role == "state" && last.is_some_and(|last| start < last.end);
                    ensure!(end - start <= most && !is_copied, "{} cannot be split into {most} bytes", weight.name);
                    spans.push(start..end);
                }
            }
        }
        let part = |Range { start, end }| (start, self.buffer(end - start, &data[start as usize..end as usize]));
        let parts = spans.into_iter().map(part).collect();
        Ok(Resident { dtype: weight.dtype.clone(), shape: weight.shape.clone(), bytes, parts })
    }

    fn buffer(&self, bytes: u64, data: &[u8]) -> wgpu::Buffer {
        let size = bytes.max(1).next_multiple_of(16);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let descriptor = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let (buffer, mut words) = (self.device.create_buffer(&descriptor), data.to_vec());
        words.resize(data.len().next_multiple_of(4), 0);
        self.queue.write_buffer(&buffer, 0, &words);
        buffer
    }

    /// Builds the pipeline of a dispatch from its shader's code.
    pub fn build(&self, dispatch: &Dispatch, target: &str, code: Vec<u8>) -> Result<Pipeline> {
        let file = dispatch.file.as_str();
        let source = match target {
            "wgsl" => {
                // Browsers need these two lines, and wgpu refuses them.
                let text = String::from_utf8(code)?.replace("enable subgroups;", "");
                wgpu::ShaderSource::Wgsl(text.replace("diagnostic(off, subgroup_uniformity);", "").into())
            }
            "spirv" if code.len() % 4 == 0 && code.starts_with(&[3, 2, 0x23, 7]) => wgpu::util::make_spirv(&code),
            _ => bail!("{file} is neither WGSL nor SPIR-V"),
        };
        let storage = dispatch.bindings.iter();
        let entries: Vec<_> = storage
            .map(|each| (each.binding, BufferBindingType::Storage { read_only: each.access == "read" }))
            .chain(dispatch.uniforms.iter().map(|block| (block.binding, BufferBindingType::Uniform)))
            .map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
                binding,
                visibility: wgpu::ShaderStages::COMPUTE,
                ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
                count: None,
            })
            .collect();
        let (device, label) = (&self.device, Some(file));
        let group = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let layout = wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&group)], ..Default::default() };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&layout)),
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: Some(&dispatch.entry_point),
            compilation_options: Default::default(),
            cache: None,
        });
        Ok((group, pipeline))
    }
}

impl<'a> Call<'a> {
    /// Checks a call, and makes its arguments and the plan's own tensors. The caller adds the weights.
    pub fn new(gpu: &'a Gpu, plan: &'a Plan, scope: Scope, arguments: &[(&'a str, &HostTensor)]) -> Result<Self> {
        let mut call = Call { gpu, plan, scope, tensors: HashMap::new(), submissions: Vec::new() };
        if let Some(flag) = &plan.flag {
            call.scope.0.insert(flag.base.clone(), Number::Integer(DETAILED.into()));
            call.tensors.insert(&flag.tensor, gpu.allocate("u32", vec![FLAG_WORDS as u64], &[])?);
        }
        for named in &plan.values {
            let value = call.scope.evaluate(&named.value)?;
            call.scope.0.insert(named.name.clone(), value);
        }
        plan.checks.iter().try_for_each(|check| call.scope.enforce(check))?;
        call.check_ranges()?;
        for (name, tensor) in arguments {
            call.allocate(name, &tensor.dtype, tensor.shape.clone(), &tensor.data)?;
        }
        for tensor in &plan.tensors {
            let extents = tensor.shape.iter().map(|extent| Ok(call.scope.integer(extent)?.max(0).try_into()?));
            let shape = extents.collect::<Result<_>>()?;
            call.allocate(&tensor.name, &tensor.dtype, shape, &[])?;
        }
        Ok(call)
    }

    /// Launches the plan, shows what it printed, and fails if it met a bad index or assert.
    pub fn run(&mut self, pipelines: &HashMap<&str, Pipeline>) -> Result<()> {
        self.run_steps(&self.plan.steps, pipelines)?;
        for submission in self.submissions.drain(..) {
            self.gpu.wait(Some(submission))?;
        }
        if let Some(flag) = &self.plan.flag {
            report(&flag.faults, &self.read(&flag.tensor)?.data)?;
        }
        Ok(())
    }

    fn allocate(&mut self, name: &'a str, dtype: &str, shape: Vec<u64>, data: &[u8]) -> Result<()> {
        let (limits, count) = (&self.plan.limits, shape.iter().fold(1, |a, b| b.saturating_mul(a)));
        ensure!(shape.iter().chain([&count]).all(|&n| n <= limits.max_elements), "{name} has too many elements");
        let bytes = count * element_bytes(dtype)?;
        let bindings = self.plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
        if let Some(last) = bindings.filter(|each| each.tensor == name).map(|each| each.first_byte).max() {
            let most = last + limits.max_binding_bytes;
            ensure!(bytes <= most, "{name} takes {bytes} bytes, and the bundle binds at most {most}");
        }
        self.tensors.insert(name, self.gpu.allocate(dtype, shape, data)?);
        Ok(())
    }

    fn tensor(&self, name: &str) -> Result<&Resident> {
        self.tensors.get(name).with_context(|| format!("there is no tensor {name}"))
    }

    /// Refuses loops that would count past an i32. A range that reads a counter is skipped until its repeat starts.
    fn check_ranges(&self) -> Result<()> {
        let most = self.plan.limits.max_elements;
        for count in self.plan.ranges.iter().filter_map(|range| self.scope.integer(range).ok()) {
            ensure!(count <= most.into(), "it would count to {count}, and kgen's indices end at {most}");
        }
        Ok(())
    }

    fn run_steps(&mut self, steps: &[Step], pipelines: &HashMap<&str, Pipeline>) -> Result<()> {
        for step in steps {
            match step {
                Step::Launch { dispatch } => self.launch(*dispatch, pipelines)?,
                Step::Repeat { counter, start, stop, step, steps } => {
                    let (mut count, stop) = (self.scope.integer(start)?, self.scope.integer(stop)?);
                    while if step.get() > 0 { count < stop } else { count > stop } {
                        self.scope.0.insert(counter.clone(), Number::Integer(count));
                        self.check_ranges()?;
                        self.run_steps(steps, pipelines)?;
                        count += i128::from(step.get());
                    }
                }
            }
        }
        Ok(())
    }

    fn launch(&mut self, number: usize, pipelines: &HashMap<&str, Pipeline>) -> Result<()> {
        let (device, limits) = (&self.gpu.device, &self.plan.limits);
        let dispatch = self.plan.dispatches.get(number).with_context(|| format!("there is no dispatch {number}"))?;
        let (x, y) = (self.scope.integer(&dispatch.grid[0])?, self.scope.integer(&dispatch.grid[1])?);
        if x <= 0 || y <= 0 {
            return Ok(());
        }
        ensure!(x.max(y) <= limits.max_groups.into(), "{x} by {y} workgroups are more than {}", limits.max_groups);

        let mut bound = Vec::new();
        for each in &dispatch.bindings {
            let Resident { parts, bytes, .. } = self.tensor(&each.tensor)?;
            let offset = each.offset.as_ref().map_or(Ok(0), |name| self.scope.integer(name))?;
            let first = each.first_byte + u64::try_from(offset).context("an offset is negative")?;
            bound.push(if first == 0 || first < *bytes {
                let (start, buffer) = parts.iter().rfind(|part| part.0 <= first).context("a part is missing")?;
                (buffer.clone(), first - start)
            } else {
                // A page past the tensor's end is never touched, but it needs a buffer that no other binding writes.
                let usage = BufferUsages::STORAGE;
                (device.create_buffer_init(&BufferInitDescriptor { label: None, contents: &[0; 16], usage }), 0)
            });
        }
        let mut entries = Vec::new();
        for (each, &(ref buffer, offset)) in dispatch.bindings.iter().zip(&bound) {
            let size = wgpu::BufferSize::new((buffer.size() - offset).min(limits.max_binding_bytes));
            let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
            entries.push(wgpu::BindGroupEntry { binding: each.binding, resource });
        }
        let block;
        if let Some(uniforms) = &dispatch.uniforms {
            let mut contents = vec![0; uniforms.size.into()];
            for field in &uniforms.fields {
                let (bytes, offset) = (self.scope.get(&field.name)?.bytes(&field.r#type)?, usize::from(field.offset));
                let place = contents.get_mut(offset..offset + bytes.len());
                place.context("a uniform is outside its block")?.copy_from_slice(&bytes);
            }
            let usage = BufferUsages::UNIFORM;
            block = device.create_buffer_init(&BufferInitDescriptor { label: None, contents: &contents, usage });
            entries.push(wgpu::BindGroupEntry { binding: uniforms.binding, resource: block.as_entire_binding() });
        }

        let (layout, pipeline) = &pipelines[dispatch.file.as_str()];
        let group = device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups(x as u32, y as u32, 1);
        drop(pass);
        self.submissions.push(self.gpu.queue.submit([encoder.finish()]));
        Ok(())
    }

    pub fn read(&self, name: &str) -> Result<HostTensor> {
        let (device, Resident { dtype, shape, bytes, parts }) = (&self.gpu.device, self.tensor(name)?);
        let [(_, buffer)] = &parts[..] else { bail!("{name} is split, and cannot be read") };
        let (sender, receiver) = std::sync::mpsc::channel();
        wgpu::util::DownloadBuffer::read_buffer(device, &self.gpu.queue, &buffer.slice(..), move |mapped| {
            sender.send(mapped.map(|view| view.to_vec())).ok();
        });
        self.gpu.wait(None)?;
        let mut data = receiver.recv()??;
        data.truncate(*bytes as usize);
        Ok(HostTensor { dtype: dtype.clone(), shape: shape.clone(), data })
    }
}
