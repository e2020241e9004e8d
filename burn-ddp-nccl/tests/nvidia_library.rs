//! Checks our view of NCCL against NVIDIA's library and header. It needs no GPU, but a C compiler
//! and `BURN_DDP_NCCL_LIBRARY`, with `include/nccl.h` beside the library's folder as in the wheel.

#[allow(dead_code, reason = "most functions need a GPU")]
#[path = "../src/abi.rs"]
mod abi;

use std::fmt::Write;
use std::mem::offset_of;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, ptr};

use abi::{Config, Functions, Status};
use burn_ddp_nccl::Library;
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};

fn library_path() -> PathBuf {
    let path = std::env::var_os("BURN_DDP_NCCL_LIBRARY");
    path.expect("set BURN_DDP_NCCL_LIBRARY to NVIDIA's libnccl.so.2")
        .into()
}

fn load() -> (Functions, i32) {
    // SAFETY: it is NCCL, and it is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(library_path()).unwrap()));
        (
            Functions::find(library).unwrap(),
            abi::version(library).unwrap(),
        )
    }
}

/// Compiles C assertions against `nccl.h`, and gives the compiler's complaints.
fn complaints(name: &str, conditions: &[String]) -> String {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::create_dir_all(&folder).unwrap();
    // All that the header needs of the CUDA toolkit.
    let runtime = "#include <stddef.h>\n\
        typedef struct CUstream_st* cudaStream_t;\ntypedef struct CUevent_st* cudaEvent_t;\n";
    fs::write(folder.join("cuda_runtime.h"), runtime).unwrap();
    fs::write(folder.join("cuda_fp16.h"), "").unwrap();
    let mut source = String::from("#include <nccl.h>\n");
    for condition in conditions {
        writeln!(source, "_Static_assert({condition}, \"{condition}\");").unwrap();
    }
    fs::write(folder.join("check.c"), source).unwrap();
    let output = Command::new("cc")
        .args(["-fsyntax-only", "-I.", "-I"])
        .arg(
            library_path()
                .with_file_name("../include")
                .canonicalize()
                .unwrap(),
        )
        .arg("check.c")
        .current_dir(folder)
        .output()
        .expect("a C compiler");
    match output.status.success() {
        true => String::new(),
        false => format!(
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        ),
    }
}

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*const ") {
        return format!("const {}*", c_type(target));
    }
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{}*", c_type(target));
    }
    match rust {
        "Status" => "ncclResult_t",
        "Config" => "ncclConfig_t",
        "usize" => "size_t",
        other => other.strip_prefix("c_").unwrap_or(other),
    }
    .into()
}

#[test]
fn a_false_assertion_is_caught() {
    assert!(complaints("false", &["ncclSum == 1".into()]).contains("ncclSum == 1"));
}

#[test]
fn the_library_loads_with_the_version_of_its_header() {
    let (_, code) = load();
    let version = Library::load().unwrap().version();
    let parts = ["NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"]
        .into_iter()
        .zip(version.split('.'));
    let mut conditions: Vec<_> = parts
        .map(|(name, part)| format!("{name} == {part}"))
        .collect();
    conditions.push(format!("NCCL_VERSION_CODE == {code}"));
    conditions.push(format!("NCCL_VERSION(2, 14, 0) == {}", abi::OLDEST_VERSION));
    assert_eq!(complaints("version", &conditions), "");
}

#[test]
fn prototypes_match_the_header() {
    let get_version: (&str, &[&str], &str) = ("ncclGetVersion", &["*mut c_int"], "Status");
    let conditions: Vec<_> = (Functions::DECLARED.iter().chain([&get_version]))
        .map(|(name, arguments, result)| {
            let arguments: Vec<_> = arguments.iter().map(|it| c_type(it)).collect();
            let ours = format!("{}({})", c_type(result), arguments.join(", "));
            format!("__builtin_types_compatible_p(__typeof__({name}), {ours})")
        })
        .collect();
    assert_eq!(complaints("prototypes", &conditions), "");
}

#[test]
fn constants_and_layouts_match_the_header() {
    use {ncclDataType_t::*, ncclRedOp_t::*};
    let config = Config::NON_BLOCKING;
    let types = [ncclFloat16, ncclBfloat16, ncclFloat32, ncclFloat64];
    let ops = [ncclSum, ncclAvg, ncclMin, ncclMax, ncclProd];
    let mut conditions = vec![
        format!("ncclSuccess == {}", Status::SUCCESS.0),
        format!("ncclInProgress == {}", Status::IN_PROGRESS.0),
        format!("NCCL_API_MAGIC == {}", config.magic),
        format!("NCCL_CONFIG_UNDEF_INT == {}", config.padding),
        format!("sizeof(ncclUniqueId) == {}", size_of::<ncclUniqueId>()),
        format!("sizeof(ncclResult_t) == {}", size_of::<Status>()),
        format!("sizeof(ncclDataType_t) == {}", size_of::<ncclDataType_t>()),
        format!("sizeof(ncclRedOp_t) == {}", size_of::<ncclRedOp_t>()),
        format!("_Alignof(ncclConfig_t) == {}", align_of::<Config>()),
    ];
    conditions.extend(types.map(|it| format!("{it:?} == {}", it as u32)));
    conditions.extend(ops.map(|it| format!("{it:?} == {}", it as u32)));
    let offsets = [
        ("size", offset_of!(Config, size)),
        ("magic", offset_of!(Config, magic)),
        ("version", offset_of!(Config, version)),
        ("blocking", offset_of!(Config, blocking)),
        ("cgaClusterSize", offset_of!(Config, padding)),
        ("minCTAs", config.size),
    ];
    conditions
        .extend(offsets.map(|(field, at)| format!("offsetof(ncclConfig_t, {field}) == {at}")));
    assert_eq!(complaints("layouts", &conditions), "");
}

#[test]
fn the_library_makes_ids_and_explains_errors() {
    let (nccl, _) = load();
    let mut ids = [ncclUniqueId { internal: [0; 128] }; 2];
    let mut state = Status::SUCCESS;
    // SAFETY: the pointers are valid, or null where NCCL checks for that.
    let (status, meaning) = unsafe {
        for id in &mut ids {
            assert_eq!((nccl.ncclGetUniqueId)(id), Status::SUCCESS);
        }
        let status = (nccl.ncclCommGetAsyncError)(ptr::null_mut(), &mut state);
        assert!(!(nccl.ncclGetLastError)(ptr::null_mut()).is_null());
        (
            status,
            std::ffi::CStr::from_ptr((nccl.ncclGetErrorString)(status)),
        )
    };
    assert_ne!(ids[0].internal, ids[1].internal);
    assert_eq!(status, Status(ncclResult_t::ncclInvalidArgument as u32));
    assert!(
        meaning.to_string_lossy().contains("invalid argument"),
        "{meaning:?}"
    );
}
