//! Catches the gradients of one micro-batch, and tells a listener as they come.
//!
//! A *tap* is an identity node on one use of a parameter. Backward reaches it right after the
//! operation that used the parameter, and the gradient stops there. Each tap hangs from an
//! *anchor*, a node of depth 1. Anchors run after all deeper nodes, so the last ends a backward.
//! A gradient *bypasses* the taps if forward got the parameter other than by `Param::val`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use burn::backend::{Dispatch, DispatchTensor};
use burn::prelude::*;

use super::leaf::open_leaves;
use super::recording::{Backward, Recording};
use super::tapped::Tapped;
use super::uses::Uses;
use super::{Backprop, Callback, Decorator, Gradients, Ladder, autodiff_id, record};
use crate::support::{lock, warn};
use crate::tensor::sum;

/// What backward calls, on the thread that runs it.
pub(crate) trait Listener: Send + 'static {
    /// A tap has caught a gradient, which may have completed an entry.
    fn on_gradient(&mut self, backward: &mut Backward);

    /// All taps of this backward have run. Whatever the listener [gives](Backward::give) now is
    /// what `backward()` returns.
    fn on_backward_end(&mut self, backward: &mut Backward);
}

/// The taps of one micro-batch. Nodes refer to it weakly, so dropping it leaves nothing behind.
pub(crate) struct Taps<L: ?Sized> {
    /// The leaf that all anchors hang from.
    root: Tensor<1>,
    on_anchor: Callback,
    ladder: Ladder,
    entry_of_id: HashMap<u64, usize>,
    state: Mutex<State<L>>,
}

struct State<L: ?Sized> {
    recording: Recording,
    listener: L,
}

impl<L: Listener> Taps<L> {
    /// `leaves` are the trainable ones among `entries` tensors, each with its entry and its
    /// [`autodiff_id`].
    pub(crate) fn new(
        device: Device,
        entries: usize,
        leaves: impl Iterator<Item = (usize, Option<u64>, DispatchTensor)>,
        ladder: &Ladder,
        listener: L,
    ) -> Arc<Self> {
        let root = Tensor::zeros([1], &device.autodiff()).require_grad();
        let (mut places, mut entry_of_id) = (Vec::new(), HashMap::new());
        let tensors = leaves.map(|(entry, id, tensor)| {
            places.push(entry);
            entry_of_id.extend(id.map(|id| (id, entry)));
            tensor
        });
        let opened = open_leaves(&root, tensors);
        let mut recording = Recording {
            leaves: (0..entries).map(|_| None).collect(),
            uses: Uses::new(entries),
            caught: vec![None; entries],
            pass: None,
        };
        for (entry, leaf) in places.into_iter().zip(opened) {
            recording.leaves[entry] = Some(leaf);
        }
        Arc::new_cyclic(|taps: &Weak<Self>| {
            let taps = taps.clone();
            Self {
                root,
                on_anchor: Callback::new(move |node| {
                    if let Some(taps) = taps.upgrade() {
                        taps.close_anchor(node.gradients());
                    }
                }),
                ladder: ladder.clone(),
                entry_of_id,
                state: Mutex::new(State {
                    recording,
                    listener,
                }),
            }
        })
    }

    /// A clone of `model` that is tapped for as long as this lives. The user's own stays as it is.
    pub(crate) fn attach<M: Module>(self: &Arc<Self>, model: &M) -> M {
        let taps = Arc::downgrade(self);
        model.clone().apply_reparameterization(Tapped { taps })
    }

    /// Reaches the listener from outside backward.
    pub(crate) fn with_listener<T>(&self, visit: impl FnOnce(&mut L, &Recording) -> T) -> T {
        let State {
            recording,
            listener,
        } = &mut *lock(&self.state);
        visit(listener, recording)
    }

    /// Like [`record_function`](super::record_function), for a collective. Its node is lifted as
    /// a tap is, so that ranks whose graphs differ reach their collectives in one order.
    ///
    /// `backward` also gets the collective's number and, while these taps live, their listener.
    pub(crate) fn record_collective<const D: usize>(
        self: &Arc<Self>,
        input: Tensor<1>,
        output: Tensor<D>,
        backward: impl Fn(Tensor<1>, usize, Option<(&mut L, &mut Backward)>) -> Tensor<1>
        + Send
        + Sync
        + 'static,
    ) -> Tensor<D> {
        let mut state = lock(&self.state);
        let rung = self.rung(Ladder::own_level(state.recording.uses.count()));
        let number = state.recording.uses.add_collective();
        drop(state);

        let lifted = self.record_anchored(rung.clone(), rung, |_| ());
        let taps = Arc::downgrade(self);
        record(output, (input, lifted), move |node| {
            let gradient = node.take_gradient();
            let gradient = match taps.upgrade() {
                Some(taps) => {
                    let State {
                        recording,
                        listener,
                    } = &mut *lock(&taps.state);
                    recording.pass.get_or_insert_default().open_anchors += 1;
                    recording.uses.collectives_ahead -= 1;
                    let pass = &mut Backward::new(recording, node.gradients());
                    backward(gradient, number, Some((listener, pass)))
                }
                None => backward(gradient, number, None),
            };
            node.pass_on(gradient);
        })
    }
}

impl<L: Listener + ?Sized> Taps<L> {
    /// Puts a tap on one use of `parameter`, if that is one of our leaves.
    pub(super) fn tap<const D: usize>(self: &Arc<Self>, parameter: Tensor<D>) -> Tensor<D> {
        let Some(&entry) = autodiff_id(&parameter).and_then(|id| self.entry_of_id.get(&id)) else {
            return parameter;
        };
        let mut state = lock(&self.state);
        let level = Ladder::shared_level(state.recording.uses.count());
        state.recording.uses.add(entry, level);
        let rung = self.rung(level);
        drop(state);

        let taps = Arc::downgrade(self);
        self.record_anchored(parameter, rung, move |node| {
            let gradient = node.take_gradient();
            match taps.upgrade() {
                Some(taps) => taps.catch(entry, level, gradient, node.gradients()),
                None => warn("a gradient is lost: call `backward()` in the step that ran forward"),
            }
        })
    }

    fn catch(&self, entry: usize, level: usize, gradient: Tensor<1>, all: &mut Gradients) {
        let State {
            recording,
            listener,
        } = &mut *lock(&self.state);
        let pass = recording.pass.get_or_insert_default();
        pass.open_anchors += 1;
        pass.taps.get_or_insert_with(|| (Instant::now(), level)).1 = level;
        recording.uses.remove(entry, level);
        recording.caught[entry] = sum(Some(gradient), recording.caught[entry].take());
        listener.on_gradient(&mut Backward::new(recording, all));
    }

    fn close_anchor(&self, all: &mut Gradients) {
        let State {
            recording,
            listener,
        } = &mut *lock(&self.state);
        let Some(pass) = &mut recording.pass else {
            return;
        };
        pass.open_anchors -= 1;
        if pass.open_anchors == 0 {
            listener.on_backward_end(&mut Backward::new(recording, all));
            recording.pass = None;
        }
    }

    fn rung(&self, level: usize) -> Tensor<1> {
        self.ladder.rung(level, &self.root.device())
    }

    /// Records a node whose parents are `rung` and a new anchor. No two nodes share an anchor,
    /// because a backward consumes the nodes that it runs, and a micro-batch may hold several.
    fn record_anchored<const D: usize>(
        &self,
        value: Tensor<D>,
        rung: Tensor<1>,
        on_backward: impl Fn(&mut dyn Backprop) + Send + Sync + 'static,
    ) -> Tensor<D> {
        Tensor::from_dispatch(Dispatch::record_anchored(
            value.into_dispatch(),
            self.root.clone().into_dispatch(),
            rung.into_dispatch(),
            self.on_anchor.clone(),
            Callback::new(on_backward),
        ))
    }
}
