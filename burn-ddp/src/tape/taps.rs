//! Catches the gradients of one micro-batch, and tells a listener as they come.
//!
//! A *tap* is an identity node on one use of a parameter. Backward reaches it right after the
//! operation that used the parameter, and the gradient stops there. Each tap hangs from an
//! *anchor*, a node of depth 1. Anchors run after all deeper nodes, so the last ends a backward.
//! A gradient *bypasses* the taps if forward got the parameter other than by `Param::val`.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use burn::backend::{Dispatch, DispatchTensor};
use burn::prelude::*;
use burn::tensor::DType;

use super::casts::embedding_tables;
use super::leaf::{Leaf, open_leaves};
use super::tapped::Tapper;
use super::uses::Uses;
use super::{Backprop, Callback, Casts, Decorator, Gradients, Ladder, autodiff_id, record};
use crate::support::{lock, warn};
use crate::tensor::{cast, sum};

thread_local! {
    /// Whether this thread holds the state of some taps, and so may be running a user's hook.
    static IS_LISTENING: Cell<bool> = const { Cell::new(false) };
}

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
    /// A leaf. Each anchor hangs from a copy of it.
    root: Tensor<1>,
    on_anchor: Callback,
    ladder: Ladder,
    entry_of_id: HashMap<u64, usize>,
    casts: Option<Casts>,
    state: Mutex<State<L>>,
}

struct State<L: ?Sized> {
    recording: Recording,
    listener: L,
}

impl<L: ?Sized> State<L> {
    fn split(&mut self) -> (&mut Recording, &mut L) {
        (&mut self.recording, &mut self.listener)
    }
}

/// What the taps have seen. An *entry* is a tensor's place in the list that they were made from.
pub(crate) struct Recording {
    leaves: Vec<Option<Leaf>>,
    uses: Uses,
    /// By entry, the sum of what its taps have caught and nobody has taken.
    caught: Vec<Option<Tensor<1>>>,
    /// `None` outside a backward.
    pass: Option<Pass>,
    /// After [`Taps::run`]: by entry, whether an earlier graph may have added to its gradient.
    pub(crate) met_older_graph: Vec<bool>,
}

/// How far the backward under way has come.
#[derive(Default)]
struct Pass {
    /// When its first tap ran, and the level of its latest.
    taps: Option<(Instant, usize)>,
    /// The anchors whose tap or collective has run, and which have yet to run themselves.
    open_anchors: usize,
}

/// A backward that is under way. Gradients are flat, and have no autodiff.
pub(crate) struct Backward<'a> {
    pub(crate) recording: &'a mut Recording,
    gradients: &'a mut Gradients,
}

impl<L: Listener> Taps<L> {
    /// `leaves` are the trainable ones among `entries` tensors, each with its entry and its
    /// [`autodiff_id`]. Forward gets the parameters as `dtype`, if there is one.
    pub(crate) fn new(
        (device, dtype): (Device, Option<DType>),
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
            met_older_graph: Vec::new(),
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
                casts: dtype.map(Casts::new),
                state: Mutex::new(State {
                    recording,
                    listener,
                }),
            }
        })
    }

    /// Runs `body` on a tapped clone of `model`. The user's own stays as it is.
    pub(crate) fn run<M: Module, T>(self: &Arc<Self>, model: &M, body: impl FnOnce(&M) -> T) -> T {
        let taps = Arc::downgrade(self);
        let uncast = (self.casts.as_ref()).map_or_else(HashSet::new, |_| embedding_tables(model));
        let result = body(&(model.clone()).apply_reparameterization(Tapper { taps, uncast }));
        // At once, because any later clone or drop of a parameter would change the answer.
        let recording = &mut lock(&self.state).recording;
        let met = |leaf: &Option<Leaf>| leaf.as_ref().is_some_and(Leaf::met_older_graph);
        recording.met_older_graph = recording.leaves.iter().map(met).collect();
        result
    }

    /// Reaches the listener from outside backward.
    pub(crate) fn with_listener<T>(&self, visit: impl FnOnce(&mut L, &Recording) -> T) -> T {
        let mut state = lock(&self.state);
        let (recording, listener) = state.split();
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
                Some(taps) => taps.listen(|recording, listener| {
                    recording.pass.get_or_insert_default().open_anchors += 1;
                    recording.uses.collectives_ahead -= 1;
                    let pass = &mut Backward::new(recording, node.gradients());
                    backward(gradient, number, Some((listener, pass)))
                }),
                None => backward(gradient, number, None),
            };
            node.pass_on(gradient);
        })
    }
}

impl<L: Listener + ?Sized> Taps<L> {
    /// Those of mixed precision.
    pub(crate) fn casts(&self) -> Option<&Casts> {
        self.casts.as_ref()
    }

    /// Makes room on the ladder for a node that is not ours: see [`Uses::add_foreign`].
    pub(crate) fn add_foreign_uses(&self, count: usize, is_trainable: bool) -> (usize, bool) {
        (lock(&self.state).recording.uses).add_foreign(count, is_trainable)
    }

    /// Puts a tap on one use of `parameter`, if that is one of our leaves, or the leaf `original`
    /// after a `ModuleMapper` has cast it.
    pub(super) fn tap<const D: usize>(
        self: &Arc<Self>,
        original: Option<u64>,
        parameter: Tensor<D>,
        may_cast: bool,
    ) -> Tensor<D> {
        if IS_LISTENING.get() {
            return parameter;
        }
        let casts = self.casts().filter(|_| may_cast);
        let mut state = lock(&self.state);
        let entry_of = |id: Option<u64>| self.entry_of_id.get(&id?).copied();
        let entry = entry_of(autodiff_id(&parameter)).or_else(|| {
            let entry = entry_of(original)?;
            let leaf = state.recording.leaves[entry].as_mut()?;
            leaf.adopt_cast(original?, &parameter).then_some(entry)
        });
        let Some(entry) = entry else {
            state.recording.uses.add_frozen();
            drop(state);
            return match casts {
                Some(casts) if parameter.is_tracked() => casts.apply(parameter),
                Some(casts) => casts.copy_of(parameter),
                None => parameter,
            };
        };
        let level = state.recording.uses.add(entry);
        let rung = self.rung(level);
        drop(state);

        let value = match casts {
            Some(casts) => casts.copy_of(parameter),
            None => parameter,
        };
        let taps = Arc::downgrade(self);
        self.record_anchored(value, rung, move |node| {
            let gradient = node.take_gradient();
            match taps.upgrade() {
                Some(taps) => taps.catch(entry, level, gradient, node.gradients()),
                None => warn("a gradient is lost: call `backward()` in the step that ran forward"),
            }
        })
    }

    fn catch(&self, entry: usize, level: usize, mut gradient: Tensor<1>, all: &mut Gradients) {
        self.listen(|recording, listener| {
            let pass = recording.pass.get_or_insert_default();
            pass.open_anchors += 1;
            pass.taps.get_or_insert_with(|| (Instant::now(), level)).1 = level;
            recording.uses.remove(entry, level);
            if let Some(leaf) = &recording.leaves[entry] {
                gradient = cast(gradient, leaf.node.dtype());
            }
            recording.caught[entry] = sum(Some(gradient), recording.caught[entry].take());
            listener.on_gradient(&mut Backward::new(recording, all));
        });
    }

    fn close_anchor(&self, all: &mut Gradients) {
        self.listen(|recording, listener| {
            let Some(pass) = &mut recording.pass else {
                return;
            };
            pass.open_anchors -= 1;
            if pass.open_anchors == 0 {
                listener.on_backward_end(&mut Backward::new(recording, all));
                recording.pass = None;
            }
        });
    }

    /// Reaches the listener from inside backward.
    fn listen<T>(&self, call: impl FnOnce(&mut Recording, &mut L) -> T) -> T {
        struct Listening;
        impl Drop for Listening {
            fn drop(&mut self) {
                IS_LISTENING.set(false);
            }
        }
        IS_LISTENING.set(true);
        let (_listening, mut state) = (Listening, lock(&self.state));
        let (recording, listener) = state.split();
        call(recording, listener)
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

impl Recording {
    /// By entry, the number of uses before its first, or [`NEVER_USED`](super::NEVER_USED).
    pub(crate) fn first_uses(&self) -> &[u32] {
        self.uses.first()
    }

    /// Whether a backward has yet to reach a collective that forward recorded.
    pub(crate) fn has_collectives_ahead(&self) -> bool {
        self.uses.collectives_ahead > 0
    }
}

impl<'a> Backward<'a> {
    fn new(recording: &'a mut Recording, gradients: &'a mut Gradients) -> Self {
        Self {
            recording,
            gradients,
        }
    }

    /// When the first tap ran.
    pub(crate) fn started_at(&self) -> Option<Instant> {
        Some(self.recording.pass.as_ref()?.taps?.0)
    }

    /// Whether this backward can add nothing more to the gradient of `entry`.
    pub(crate) fn is_complete(&self, entry: usize) -> bool {
        let Recording { leaves, uses, .. } = &*self.recording;
        let taps = self.recording.pass.as_ref().and_then(|pass| pass.taps);
        uses.is_complete(entry, taps.map_or(usize::MAX, |(_, level)| level))
            && !leaves[entry].as_ref().is_some_and(Leaf::is_bypassed)
    }

    /// At the end of backward: by entry, whether its gradient may yet grow by bypassing the taps.
    pub(crate) fn bypassed(&self) -> Vec<bool> {
        let leaves = &self.recording.leaves;
        // A graph from before the micro-batch may reach any leaf.
        let met_older_graph = leaves.iter().flatten().any(Leaf::met_older_graph);
        let is_bypassed = |leaf: &Leaf| met_older_graph || leaf.is_bypassed();
        let flags = leaves.iter().map(|it| it.as_ref().is_some_and(is_bypassed));
        flags.collect()
    }

    /// Removes the gradient of `entry` so far: what its taps caught, and what bypassed them.
    pub(crate) fn take(&mut self, entry: usize) -> Option<Tensor<1>> {
        let bypassed = (self.recording.leaves[entry].as_ref()?.node).take(self.gradients);
        sum(self.recording.caught[entry].take(), bypassed)
    }

    /// Adds to the gradient that `backward()` will return for `entry`. Returns the very tensor
    /// that the user's code will find.
    pub(crate) fn give(&mut self, entry: usize, gradient: Tensor<1>) -> Option<DispatchTensor> {
        let leaf = self.recording.leaves[entry].as_ref()?;
        Some(leaf.node.give(self.gradients, gradient))
    }
}
