//! Runs one of the fleet's state machines: makes its calls, keeps its watches, and feeds it what they bring.

use std::collections::BTreeMap;
use std::convert::Infallible;

use futures::future::BoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::fleet::{Clock, Machine};
use crate::model::time::{Time, millis};

/// `call` and `watch` send their events to the channel of `events`. Dropping this future ends all that they began.
pub async fn drive<M: Machine>(
    mut machine: M,
    mut events: UnboundedReceiver<M::Event>,
    mut call: impl FnMut(M::Call) -> Option<BoxFuture<'static, ()>>,
    mut watch: impl FnMut(M::Watch) -> BoxFuture<'static, ()>,
) -> Infallible {
    let (origin, start) = (Time::now(), Instant::now());
    let (mut calls, mut watches, mut next) = (JoinSet::new(), BTreeMap::<M::Watch, JoinSet<()>>::new(), None);
    loop {
        let began = Instant::now();
        let clock = Clock::new(origin + (began - start), Time::now());
        while let Some(event) = next.take().or_else(|| events.try_recv().ok()) {
            machine.observe(event, clock.now);
        }
        let step = machine.advance(&clock);
        while calls.try_join_next().is_some() {}
        step.calls.into_iter().filter_map(&mut call).for_each(|call| drop(calls.spawn(call)));
        watches.retain(|running, _| step.watches.contains(running));
        for wanted in step.watches {
            watches.entry(wanted).or_insert_with(|| JoinSet::from_iter([watch(wanted)]));
        }
        // However fast events come, the machine takes at most a quarter of the time. Timers count whole milliseconds.
        if began.elapsed() > millis(1) {
            sleep_until(began + began.elapsed() * 4).await;
        }
        let event = async {
            match events.recv().await {
                Some(event) => event,
                None => std::future::pending().await,
            }
        };
        next = match clock.wake() {
            Some(wake) => timeout_at(start + wake.since(origin), event).await.ok(),
            None => Some(event.await),
        };
    }
}
