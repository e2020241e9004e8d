//! Finds NCCL at run time. cudarc's own loader never tries `libnccl.so.2`, and panics on failure.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int};
use std::fmt;
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use cudarc::nccl::sys::ncclUniqueId;

use crate::abi::{self, Functions, Status};
use crate::{Error, Result};

const PATH_VARIABLE: &str = "BURN_DDP_NCCL_LIBRARY";
const DEFAULT_NAME: &str = "libnccl.so.2";

/// The NCCL library. Once loaded it stays in the process, because it keeps threads of its own.
#[derive(Clone)]
pub struct Library {
    pub(crate) functions: Arc<Functions>,
    pub(crate) version_code: c_int,
}

impl Library {
    /// Loads the file that `BURN_DDP_NCCL_LIBRARY` names, or else the system's `libnccl.so.2`.
    /// That runs its code: see [`load_from`](Self::load_from).
    pub fn load() -> Result<Self> {
        match std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty()) {
            Some(path) => {
                Self::load_from(path.to_str().map_or(&*path, |text| unquote(text).as_ref()))
            }
            None => Self::load_from(DEFAULT_NAME),
        }
    }

    /// Loads this file, which must be NCCL 2.14 or later.
    ///
    /// Loading runs the file's code with all of this process's rights, before anything can be
    /// checked. It is not `unsafe`, but name only a file that you would run as a program.
    pub fn load_from(path: impl AsRef<Path>) -> Result<Self> {
        if !cfg!(target_os = "linux") {
            return Err(Error::Unavailable("NCCL exists only on Linux".into()));
        }
        let path = path.as_ref();
        let unusable = |why: String| {
            Error::Unavailable(format!(
                "NCCL cannot be loaded from {path:?}: {why}. Install NCCL {} or later (a PyTorch \
                 for CUDA brings it, under site-packages/nvidia/nccl/lib) and set {PATH_VARIABLE} to the path of its {DEFAULT_NAME}",
                show_version(abi::OLDEST_VERSION),
            ))
        };

        // SAFETY: the user installed or named this file as NCCL, whose initializers are sound.
        let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
            unusable(
                error
                    .source()
                    .map_or(error.to_string(), ToString::to_string),
            )
        })?;
        // SAFETY: a library that exports NCCL's names is NCCL.
        let version_code = unsafe { abi::version(&library) }
            .ok_or_else(|| unusable("it is not NCCL, as it has no ncclGetVersion".into()))?;
        if version_code < abi::OLDEST_VERSION {
            let version = show_version(version_code);
            return Err(unusable(format!("version {version} is too old")));
        }
        // SAFETY: it is NCCL, and it is never unloaded.
        let functions = unsafe { Functions::find(&library) }
            .map_err(|name| unusable(format!("it has no {name}")))?;
        std::mem::forget(library);
        Ok(Self {
            functions: Arc::new(functions),
            version_code,
        })
    }

    /// The version, such as `2.30.7`.
    pub fn version(&self) -> String {
        show_version(self.version_code)
    }

    /// Makes the id by which ranks find each other. NCCL starts listening for them.
    pub(crate) fn unique_id(&self) -> Result<ncclUniqueId, String> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: it writes one id.
        match unsafe { (self.functions.ncclGetUniqueId)(&mut id) } {
            Status::SUCCESS => Ok(id),
            status => Err(self.explain(status)),
        }
    }

    /// NCCL's words for a failure, with the last warning that it logged.
    pub(crate) fn explain(&self, status: Status) -> String {
        // SAFETY: both return a string in static storage. The first accepts any code, and the
        // second is documented to ignore its communicator.
        let (meaning, warning) = unsafe {
            (
                text((self.functions.ncclGetErrorString)(status)),
                text((self.functions.ncclGetLastError)(ptr::null_mut())),
            )
        };
        match warning.trim() {
            "" => format!("NCCL error {}, {meaning}", status.0),
            warning => format!("NCCL error {}, {meaning}: {warning}", status.0),
        }
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "NCCL {}", self.version())
    }
}

/// # Safety
/// `pointer` is null or points at a C string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }
        .to_string_lossy()
        .into_owned()
}

/// Drops the spaces, quotes and carriage return that a value picks up from an environment file.
fn unquote(value: &str) -> &str {
    value.trim().trim_matches(['"', '\''])
}

pub(crate) fn show_version(code: c_int) -> String {
    // Up to 2.8 the minor version had one digit.
    let major = if code < 10_000 { 1_000 } else { 10_000 };
    format!("{}.{}.{}", code / major, code % major / 100, code % 100)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_version_code_are_read() {
        assert_eq!(show_version(2708), "2.7.8");
        assert_eq!(show_version(23007), "2.30.7");
    }

    #[test]
    fn a_path_survives_an_environment_file() {
        assert_eq!(
            unquote(" \"/opt/my nccl/libnccl.so.2\"\r"),
            "/opt/my nccl/libnccl.so.2"
        );
    }

    #[test]
    fn a_missing_library_is_an_error_that_says_what_to_do() {
        let error = Library::load_from("/no/such/libnccl.so.2")
            .unwrap_err()
            .to_string();
        let advice = if cfg!(target_os = "linux") {
            PATH_VARIABLE
        } else {
            "only on Linux"
        };
        assert!(error.contains(advice), "{error}");
    }
}
