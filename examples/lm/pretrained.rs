//! Reads GPT-2's weights as Hugging Face publishes them.

use std::path::{Path, PathBuf};
use std::{fs, io};

use burn::store::{FloatCastAdapter, ModuleSnapshot, ModuleStore, SafetensorsStore};
use burn::tensor::DType;

use crate::Outcome;
use crate::model::{Gpt, GptConfig};

/// Those of the published models, all of whose heads are 64 wide.
const WIDTHS: [usize; 4] = [768, 1024, 1280, 1600];

pub struct Pretrained {
    pub config: GptConfig,
    path: PathBuf,
}

impl Pretrained {
    /// Reads only the shapes.
    pub fn open(path: &Path, dropout: f64) -> Outcome<Self> {
        let config = read_config(path, dropout).map_err(|error| about(path, &*error))?;
        let path = path.to_owned();
        Ok(Self { config, path })
    }

    pub fn load_into(&self, mut model: Gpt) -> Outcome<Gpt> {
        let loaded = model.load_from(&mut store(&self.path));
        let unused = loaded.map_err(|error| about(&self.path, &error))?.unused;
        // These two are the attention's mask, and no weights.
        let is_mask = |it: &str| it.ends_with(".attn.bias") || it.ends_with(".attn.masked_bias");
        match unused.iter().find(|name| !is_mask(name)) {
            Some(name) => Err(about(&self.path, &format!("GPT-2 has no `{name}`")).into()),
            None => Ok(model),
        }
    }
}

fn about(path: &Path, error: &(impl std::fmt::Display + ?Sized)) -> String {
    format!("cannot read GPT-2 from {}: {error}", path.display())
}

fn store(path: &Path) -> SafetensorsStore {
    SafetensorsStore::from_file(path)
        .with_key_remapping(r"^transformer\.", "")
        .with_key_remapping(r"(ln_.)\.weight$", "$1.gamma")
        .with_key_remapping(r"(ln_.)\.bias$", "$1.beta")
        // For weights that were published in 16 bits.
        .with_from_adapter(FloatCastAdapter::to(DType::F32))
}

fn read_config(path: &Path, dropout: f64) -> Outcome<GptConfig> {
    if path.is_dir() {
        return Err("it is a folder: name the `model.safetensors` in it".into());
    }
    let mut store = store(path);
    let tensors = store.get_all_tensors()?;
    let shape = |name: &str| match tensors.get(name).map(|it| &it.shape[..]) {
        Some(&[rows, columns]) => Ok((rows, columns)),
        _ => Err(format!("it has no matrix `{name}`")),
    };
    let has_layer = |layer: &usize| tensors.contains_key(&format!("h.{layer}.ln_1.gamma"));
    let (vocabulary, width) = shape("wte.weight")?;
    Ok(GptConfig {
        vocabulary,
        positions: shape("wpe.weight")?.0,
        layers: (0..).take_while(has_layer).count(),
        width,
        heads: heads(&path.with_file_name("config.json"), width)?,
        dropout,
    })
}

/// No shape tells their number.
fn heads(config: &Path, width: usize) -> Outcome<usize> {
    let text = match fs::read(config) {
        Err(it) if it.kind() == io::ErrorKind::NotFound && WIDTHS.contains(&width) => {
            return Ok(width / 64);
        }
        text => text.map_err(|error| format!("its `config.json` is needed: {error}"))?,
    };
    let config: serde_json::Value =
        serde_json::from_slice(&text).map_err(|error| format!("its `config.json`: {error}"))?;
    match config["n_head"].as_u64().map(|it| it as usize) {
        Some(heads) if config["n_embd"] == width && width.is_multiple_of(heads) => Ok(heads),
        _ => Err("the `config.json` beside it is of another model".into()),
    }
}
