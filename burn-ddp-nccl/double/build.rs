//! Names the shared library as the CUDA driver. Once it is loaded as NCCL, the dynamic linker then
//! answers cudarc's request for the driver with it too, even on a machine that has a real one.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
    }
}
