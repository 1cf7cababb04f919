//! Translates the shaders as wgpu does for Vulkan, Metal and DX12.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use charrnn::{Cell, Shape, WgslJob, WgslShader, WgslTarget};
use naga::back::{hlsl, msl, spv};
use naga::valid::{
    Capabilities, ModuleInfo, ShaderStages, SubgroupOperationSet, ValidationFlags, Validator,
};
use wgpu::Backend;

use super::wgpu_adapters::{DEFAULT_JOB, list_targets};
use crate::common::{CommandOutput, Sandbox, parse_number, skip};

/// An HLSL compiler that Linux distributions package. `.ci/cross shaders` runs Microsoft's.
const HLSL_COMPILER: &str = "glslangValidator";
const HLSL_COMPILER_OPTIONS: &str = "-D -V --target-env vulkan1.1 -Od -e main";
const SPIRV_MAGIC_NUMBER: u32 = 0x0723_0203;

/// The model of `charrnn bench`.
const BENCHMARK_JOB: WgslJob = WgslJob {
    shape: Shape {
        cell: Cell::Lstm,
        layers: 2,
        hidden: 256,
        embed: 128,
        vocab: 65,
    },
    ngram_count: 0,
    batch_size: 64,
    seq_len: 128,
    sample_count: 1,
};

struct ValidatedModule {
    module: naga::Module,
    info: ModuleInfo,
}

impl ValidatedModule {
    fn parse(source: &str) -> Self {
        let module = naga::front::wgsl::parse_str(source)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
        // These correspond to the features that the backend requests.
        let capabilities =
            Capabilities::IMMEDIATES | Capabilities::SHADER_FLOAT16 | Capabilities::SUBGROUP;
        let info = Validator::new(ValidationFlags::all(), capabilities)
            .subgroup_stages(ShaderStages::COMPUTE)
            .subgroup_operations(SubgroupOperationSet::ARITHMETIC)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
        Self { module, info }
    }

    fn compute_workgroup_bytes(&self) -> usize {
        let variables = self.module.global_variables.iter();
        variables
            .filter(|(_, variable)| variable.space == naga::AddressSpace::WorkGroup)
            .map(|(_, variable)| &self.module.types[variable.ty].inner)
            .map(|ty| ty.size(self.module.to_ctx()) as usize)
            .sum()
    }

    fn to_spirv(&self) -> Vec<u32> {
        let options = spv::Options {
            lang_version: (1, 5),
            bounds_check_policies: Default::default(),
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            ..Default::default()
        };
        spv::write_vec(&self.module, &self.info, &options, None).unwrap()
    }

    fn to_msl(&self) -> String {
        let options = msl::Options {
            lang_version: (2, 1),
            ..Default::default()
        };
        let (text, _) =
            msl::write_string(&self.module, &self.info, &options, &Default::default()).unwrap();
        text
    }

    fn to_hlsl(&self, shader_model: hlsl::ShaderModel) -> String {
        let options = hlsl::Options {
            shader_model,
            immediates_target: Some(Default::default()),
            zero_initialize_workgroup_memory: false,
            restrict_indexing: false,
            force_loop_bounding: false,
            ..Default::default()
        };
        let mut text = String::new();
        hlsl::Writer::new(&mut text, &options, &Default::default())
            .write(&self.module, &self.info, None)
            .unwrap();
        text
    }
}

fn list_shaders(job: WgslJob, target: &WgslTarget) -> Vec<WgslShader> {
    let mut shaders = job.list_training_shaders(target).unwrap();
    shaders.extend(job.list_sampling_shaders(target).unwrap());
    shaders
}

/// Returns one shader from each set that differs only in its constants.
fn list_representative_shaders() -> Vec<WgslShader> {
    let mut gru_job = DEFAULT_JOB;
    gru_job.shape.cell = Cell::Gru;
    let mut shaders_by_code = BTreeMap::new();
    for (_, target) in list_targets() {
        for job in [DEFAULT_JOB, BENCHMARK_JOB, gru_job] {
            for shader in list_shaders(job, &target) {
                let source = shader.build_source();
                let code = source.lines().filter(|line| !line.starts_with("const "));
                shaders_by_code.insert(code.collect::<String>(), shader);
            }
        }
    }
    shaders_by_code.into_values().collect()
}

#[test]
fn shaders_translate_to_spirv_msl_and_hlsl() {
    let sandbox = Sandbox::new();
    let mut hlsl_files = Vec::new();
    for (index, shader) in list_representative_shaders().iter().enumerate() {
        let (name, source) = (shader.name(), shader.build_source());
        let module = ValidatedModule::parse(&source);
        let workgroup_bytes = module.compute_workgroup_bytes();
        assert!(workgroup_bytes <= shader.workgroup_bytes, "{name}");
        assert_eq!(module.to_spirv()[0], SPIRV_MAGIC_NUMBER, "{name}");
        assert!(module.to_msl().contains("kernel void"), "{name}");
        let hlsl = module.to_hlsl(hlsl::ShaderModel::V6_2);
        let uses_subgroups = source.contains("subgroupAdd");
        assert_eq!(hlsl.contains("WaveGetLaneIndex"), uses_subgroups, "{name}");
        // HLSL's f16 loads are templates, which only DXC supports.
        if !source.starts_with("enable f16") {
            let file = format!("{index}.comp.hlsl");
            sandbox.write(&file, hlsl);
            hlsl_files.push(file);
        }
    }

    if let Err(error) = Command::new(HLSL_COMPILER).arg("--version").output() {
        return skip("hlsl", format!("{HLSL_COMPILER}: {error}"));
    }
    for file in hlsl_files {
        let mut compiler = Command::new(HLSL_COMPILER);
        compiler.current_dir(sandbox.path(""));
        compiler.args(HLSL_COMPILER_OPTIONS.split(' ')).arg(file);
        CommandOutput::from(compiler.output().unwrap()).assert_success();
    }
}

#[test]
fn every_wgsl_file_is_in_a_translated_shader() {
    let shaders = list_representative_shaders();
    let sources: Vec<String> = shaders.iter().map(WgslShader::build_source).collect();
    for entry in ignore::Walk::new(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders")) {
        let path = entry.unwrap().into_path();
        if path.is_file() {
            let text = std::fs::read_to_string(&path).unwrap();
            let is_used = sources.iter().any(|source| source.contains(&text));
            assert!(is_used, "no shader includes {}", path.display());
        }
    }
}

/// Returns the job that `train` plans with `options` for 1.1 MB of Shakespeare.
fn plan_job(options: &str) -> WgslJob {
    let sandbox = Sandbox::new();
    let text_path = concat!(env!("CARGO_MANIFEST_DIR"), "/models/shakespeare.txt");
    let text = std::fs::read_to_string(text_path).unwrap();
    sandbox.write("text.txt", &text[..text.floor_char_boundary(1_100_000)]);
    let command = format!("train text.txt --dry-run --backend cpu --json {options}");
    let plan = sandbox.run(command.trim_end()).parse_json();
    let get_count = |key: &str| parse_number(&plan[key]) as usize;
    WgslJob {
        ngram_count: get_count("ngrams"),
        batch_size: get_count("batch_size"),
        seq_len: get_count("seq_len"),
        sample_count: 1,
        shape: serde_json::from_value(plan).unwrap(),
    }
}

fn export_shader(source: &str, target: &WgslTarget, path: &Path) {
    let write_file = |extension: &str, contents: &[u8]| {
        std::fs::write(path.with_extension(extension), contents).unwrap();
    };
    let module = ValidatedModule::parse(source);
    write_file("wgsl", source.as_bytes());
    if target.backend != Backend::Dx12 {
        return write_file("spv", bytemuck::cast_slice(&module.to_spirv()));
    }
    let shader_model = match target.min_subgroup_size {
        Some(_) => hlsl::ShaderModel::V6_2,
        None => hlsl::ShaderModel::V5_1,
    };
    write_file("hlsl", module.to_hlsl(shader_model).as_bytes());
}

/// Writes each adapter's shaders to
/// `$CHARRNN_TEST_SHADER_DIRECTORY/ADAPTER/JOB-DTYPE-INDEX-NAME.*`.
#[test]
#[ignore = "`.ci/cross shaders` runs this, and compiles the files that it writes"]
fn export_shaders() {
    let root_directory = PathBuf::from(std::env::var_os("CHARRNN_TEST_SHADER_DIRECTORY").unwrap());
    let jobs = [
        ("default", plan_job("")),
        ("best", plan_job("--preset best")),
        ("2x256", plan_job("--layers 2 --hidden 256")),
        ("large-batch", plan_job("--batch-size 512")),
        ("bench", BENCHMARK_JOB),
    ];
    let mut exported = BTreeSet::new();
    for (adapter_name, target) in list_targets() {
        let directory = root_directory.join(adapter_name);
        std::fs::create_dir_all(&directory).unwrap();
        let dtype = if target.has_f16 { "f16" } else { "f32" };
        for (job_name, job) in jobs {
            for (index, shader) in list_shaders(job, &target).iter().enumerate() {
                let source = shader.build_source();
                if exported.insert((adapter_name, source.clone())) {
                    let name = shader.name().replace('/', "_");
                    let path = directory.join(format!("{job_name}-{dtype}-{index}-{name}"));
                    export_shader(&source, &target, &path);
                }
            }
        }
    }
}
