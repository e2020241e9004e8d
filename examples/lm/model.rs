//! GPT-2, with the names that Hugging Face gives its parameters.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{
    Dropout, DropoutConfig, Embedding, EmbeddingConfig, Initializer, LayerNorm, LayerNormConfig,
    Linear, LinearConfig,
};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{gelu_approximate, softmax};
use burn_ddp::autocast;

#[derive(Clone, Copy, Debug)]
pub struct GptConfig {
    pub vocabulary: usize,
    pub positions: usize,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub dropout: f64,
}

#[derive(Module, Debug)]
pub struct Gpt {
    /// The tokens' embeddings, which are also the weights of the output layer.
    wte: Embedding,
    /// The positions' embeddings.
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
    dropout: Dropout,
}

#[derive(Module, Debug)]
struct Attention {
    c_attn: Linear,
    c_proj: Linear,
    dropout: Dropout,
    heads: usize,
}

#[derive(Module, Debug)]
struct Mlp {
    c_fc: Linear,
    c_proj: Linear,
}

impl GptConfig {
    pub fn init(self, device: &Device) -> Gpt {
        let (width, dropout) = (self.width, DropoutConfig::new(self.dropout).init());
        let normal = |std| Initializer::Normal { mean: 0.0, std };
        let table = |rows| EmbeddingConfig::new(rows, width).with_initializer(normal(0.02));
        let norm = || LayerNormConfig::new(width).init(device);
        let linear = |inputs, outputs, std| {
            let layer = LinearConfig::new(inputs, outputs).with_initializer(normal(std));
            Linear {
                bias: Some(Initializer::Zeros.init([outputs], device)),
                ..layer.init(device)
            }
        };
        // Each block adds twice to the residual stream, whose variance should not grow with depth.
        let small = 0.02 / (2.0 * self.layers as f64).sqrt();
        let block = |_| Block {
            ln_1: norm(),
            attn: Attention {
                c_attn: linear(width, 3 * width, 0.02),
                c_proj: linear(width, width, small),
                dropout: dropout.clone(),
                heads: self.heads,
            },
            ln_2: norm(),
            mlp: Mlp {
                c_fc: linear(width, 4 * width, 0.02),
                c_proj: linear(4 * width, width, small),
            },
            dropout: dropout.clone(),
        };
        Gpt {
            wte: table(self.vocabulary).init(device),
            wpe: table(self.positions).init(device),
            h: (0..self.layers).map(block).collect(),
            ln_f: norm(),
            dropout,
        }
    }
}

impl Gpt {
    /// For each of `tokens`, in a row of its own, the logits of the token after it.
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        let ([batch, len], device) = (tokens.dims(), tokens.device());
        let positions = Tensor::arange(0..len as i64, &device).unsqueeze();
        let future = Tensor::<2, Bool>::tril_mask([len, len], 0, &device).unsqueeze();
        // Under mixed precision, embeddings stay in f32 and all other weights are cast.
        let x = autocast(self.wte.forward(tokens) + self.wpe.forward(positions));
        let x = (self.h.iter()).fold(self.dropout.forward(x), |x, it| it.forward(x, &future));
        let x = self.ln_f.forward(x).reshape([(batch * len) as i64, -1]);
        x.matmul(autocast(self.wte.weight.val()).transpose())
    }

    /// The mean cross-entropy of each token of `windows` but the first, given those before it.
    pub fn loss(&self, windows: Tensor<2, Int>) -> Tensor<1> {
        let len = windows.dims()[1] - 1;
        // 16 bits would round a rare token's probability away.
        let logits = self
            .forward(windows.clone().narrow(1, 0, len))
            .cast(DType::F32);
        let loss = CrossEntropyLossConfig::new().init(&logits.device());
        loss.forward(logits, windows.narrow(1, 1, len).flatten(0, 1))
    }
}

impl Block {
    fn forward(&self, x: Tensor<3>, future: &Tensor<4, Bool>) -> Tensor<3> {
        let attended = self.attn.forward(self.ln_1.forward(x.clone()), future);
        let x = x + self.dropout.forward(attended);
        let hidden = gelu_approximate(self.mlp.c_fc.forward(self.ln_2.forward(x.clone())));
        x + self.dropout.forward(self.mlp.c_proj.forward(hidden))
    }
}

impl Attention {
    fn forward(&self, x: Tensor<3>, future: &Tensor<4, Bool>) -> Tensor<3> {
        let [batch, len, width] = x.dims();
        let (all, size) = (self.c_attn.forward(x), width / self.heads);
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let part = all.clone().narrow(2, part * width, width);
            part.reshape([batch, len, self.heads, size]).swap_dims(1, 2)
        });
        let scores = (queries / (size as f64).sqrt()).matmul(keys.transpose());
        let future = future.clone().expand(scores.shape());
        let weights = softmax(scores.mask_fill(future, f32::NEG_INFINITY), 3);
        let mixed = self.dropout.forward(weights).matmul(values).swap_dims(1, 2);
        self.c_proj.forward(mixed.reshape([batch, len, width]))
    }
}
