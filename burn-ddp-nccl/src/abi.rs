//! The part of NCCL's C interface that we call. `tests/nvidia_library.rs` checks it against `nccl.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::nccl::sys::{
    cudaStream_t, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId,
};

/// 2.14 brought non-blocking communicators, without which a hang cannot be aborted safely.
pub const OLDEST_VERSION: c_int = 21400;

/// `ncclResult_t`, as a number: a newer library may return a code that cudarc's enum lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub c_uint);

impl Status {
    pub const SUCCESS: Self = Self(ncclResult_t::ncclSuccess as c_uint);
    pub const IN_PROGRESS: Self = Self(ncclResult_t::ncclInProgress as c_uint);
}

/// `ncclConfig_t` as of 2.14. Later versions read `size` and `version`, and default the rest.
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: c_uint,
    pub version: c_uint,
    pub blocking: c_int,
    /// Padding in 2.14 and `cgaClusterSize` later, so it holds "undefined".
    pub padding: c_int,
}

impl Config {
    pub const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: OLDEST_VERSION as c_uint,
        blocking: 0,
        padding: c_int::MIN,
    };
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Functions {
            /// Each function's name, then the Rust types of its arguments and of its result.
            #[cfg(test)]
            #[allow(dead_code, reason = "for the check against the header")]
            pub const DECLARED: &[(&str, &[&str], &str)] =
                &[$((stringify!($name), &[$(stringify!($argument)),*], stringify!($result)),)*];

            /// Finds every function, or names the first that is missing.
            ///
            /// # Safety
            /// `library` is NCCL, and stays loaded for as long as the functions are called.
            pub unsafe fn find(library: &libloading::Library) -> Result<Self, &'static str> {
                Ok(Self {
                    // SAFETY: in NCCL, the symbol of this name has this type.
                    $($name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| stringify!($name))?,)*
                })
            }
        }
    };
}

functions! {
    fn ncclGetErrorString(Status) -> *const c_char;
    fn ncclGetLastError(ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(*mut ncclUniqueId) -> Status;
    fn ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> Status;
    fn ncclCommGetAsyncError(ncclComm_t, *mut Status) -> Status;
    fn ncclCommFinalize(ncclComm_t) -> Status;
    fn ncclCommDestroy(ncclComm_t) -> Status;
    fn ncclCommAbort(ncclComm_t) -> Status;
    fn ncclAllReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Status;
    fn ncclBroadcast(*const c_void, *mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    fn ncclReduce(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, cudaStream_t) -> Status;
    fn ncclAllGather(*const c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, cudaStream_t) -> Status;
    fn ncclReduceScatter(*const c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) -> Status;
}

/// The library's version code. It is read before the rest, which an old library lacks.
///
/// # Safety
/// If `library` has a symbol `ncclGetVersion`, it is NCCL's.
pub unsafe fn version(library: &libloading::Library) -> Option<c_int> {
    type GetVersion = unsafe extern "C" fn(*mut c_int) -> Status;
    // SAFETY: in NCCL, the symbol has this type.
    let get_version = unsafe { library.get::<GetVersion>("ncclGetVersion") }.ok()?;
    let mut code = 0;
    // SAFETY: it writes one `int`.
    (unsafe { get_version(&mut code) } == Status::SUCCESS).then_some(code)
}
