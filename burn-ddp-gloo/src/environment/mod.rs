//! Reads a group's configuration from what a launcher put in the environment.

mod address;
mod address_file;
mod ancestry;
mod host_list;
mod launcher;
mod master;
mod settings;
#[cfg(test)]
mod tests;
mod torch_store;
mod unsupported;
mod variables;

use crate::{GroupConfig, Result, system::warn};
use ancestry::Ancestor;
use launcher::Launcher;
use variables::Variables;

/// The time in the environment variable `name`, written as for `BURN_DDP_TIMEOUT`.
pub fn duration_variable(name: &str) -> Result<Option<std::time::Duration>> {
    Variables::of_this_process().duration(name)
}

impl GroupConfig {
    /// The configuration given by burn-ddp-run, torchrun, mpirun, srun, Flux, a Kubernetes Job,
    /// Kubeflow, or by hand in `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
    ///
    /// With none of these the group has one rank, unless another launcher seems to have started
    /// several processes, which is an error. When launchers nest, the innermost one counts.
    pub fn from_env() -> Result<Self> {
        let mut config = read(&Variables::of_this_process(), &ancestry::of_this_process)?;
        config.is_from_env = true;
        Ok(config)
    }
}

/// Whether a launcher started this process as a rank.
///
/// A shell or batch script inside a Slurm allocation is not one.
pub fn is_rank() -> bool {
    is_rank_in(&Variables::of_this_process())
}

fn is_rank_in(variables: &Variables) -> bool {
    // With one of these but no RANK, it was meant to be a rank, and `from_env` says what is
    // missing.
    !Launcher::present(variables).is_empty()
        || variables.has("WORLD_SIZE")
        || variables.has("LOCAL_RANK")
        || unsupported::is_rank(variables)
}

fn read(variables: &Variables, ancestors: &dyn Fn() -> Vec<Ancestor>) -> Result<GroupConfig> {
    let mut config = GroupConfig::single();
    let launcher = Launcher::innermost(variables, ancestors);
    match launcher {
        Some(launcher) => {
            let info = launcher.rank_info(variables)?;
            config.rank = info.rank;
            config.world_size = info.world_size;
            config.local_rank = info.local_rank;
            if info.is_one_host
                && info.rank == 0
                && let Some(warning) = unsupported::other_hosts(variables)
            {
                warn(&warning);
            }
            if info.world_size > 1 {
                master::configure(
                    &mut config,
                    launcher,
                    info.is_one_host,
                    variables,
                    ancestors,
                )?;
            }
        }
        None => launcher::refuse_leftovers(variables)?,
    }
    if config.world_size == 1 {
        unsupported::refuse_training_alone(launcher, variables, ancestors)?;
    }
    settings::apply(config, variables)
}
