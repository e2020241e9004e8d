//! The types that collectives carry.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A number that collectives can carry: `f32`, `f64`, `f16`, `bf16` or an integer of up to 64 bits.
pub trait Element: bytemuck::Pod + Send + Sync + Sealed {}

/// Keeps [`Element`] closed: other crates cannot name this trait.
#[expect(unnameable_types, reason = "that is what seals `Element`")]
pub trait Sealed {
    const TYPE: DataType;
}

macro_rules! elements {
    ($($variant:ident: $type:ident),*) => {
        /// An element type as a value, so that everything under the public calls works on bytes.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[expect(unnameable_types, reason = "only `Sealed` mentions it")]
        pub enum DataType { $($variant),* }

        impl DataType {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$variant => stringify!($type)),* }
            }

            pub(crate) fn width(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>()),* }
            }
        }

        $(
            impl Element for $type {}
            impl Sealed for $type { const TYPE: DataType = DataType::$variant; }
        )*
    };
}

elements!(
    F32: f32, F64: f64, F16: f16, Bf16: bf16,
    I8: i8, I16: i16, I32: i32, I64: i64,
    U8: u8, U16: u16, U32: u32, U64: u64
);

impl DataType {
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::Bf16)
    }

    pub(crate) fn is_signed_integer(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }
}
