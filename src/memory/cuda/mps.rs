//! Refuses a GPU that this process would share through MPS.
//!
//! Ranks take the sidecar's exit as proof that none of its copies will land. But the MPS server may
//! go on with the work of a client that has died.

use std::{env, path::PathBuf};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;

use super::context::Visible;

pub(super) fn refuse(gpu: &Visible) -> Result<(), String> {
    // An older driver lacks the attribute. It joins MPS if it finds the daemon's pipe.
    let is_client = gpu.has(CU_DEVICE_ATTRIBUTE_MPS_ENABLED).unwrap_or_else(|_| pipe().exists());
    if !is_client {
        return Ok(());
    }
    Err(format!(
        "{} is shared through MPS, under which a dead sidecar's copies could still overwrite an \
         engine's pages; turn MPS off for that GPU, or keep the sidecar out of it by setting its \
         CUDA_MPS_PIPE_DIRECTORY to an empty folder, with the GPU in the default compute mode",
        gpu.uuid
    ))
}

fn pipe() -> PathBuf {
    let folder = env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
    PathBuf::from(folder).join("control")
}
