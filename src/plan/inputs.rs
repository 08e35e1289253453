//! Questions about the settings, the picture and the time. None of them starts a call or a watch.

use std::cell::Cell;

use crate::model::time::Time;
use crate::model::{
    Action, Answer, Call, CallKey, EvictionRequest, KUBELET_SYNC, Picture, Pod, PodHistory, Policy, Query, Viewed,
};

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub policy: &'a Policy,
    pub picture: &'a Picture,
    pub now: Time,
    wake: &'a Cell<Option<Time>>,
}

impl<'a> Inputs<'a> {
    /// `wake` ends up as the earliest moment at which an answer of [`Self::reached`] changes.
    pub fn new(policy: &'a Policy, picture: &'a Picture, now: Time, wake: &'a Cell<Option<Time>>) -> Self {
        Self { policy, picture, now, wake }
    }

    /// Whether `moment` has come. Rules read the clock through this, so that the next plan is made when it does.
    pub fn reached(self, moment: Time) -> bool {
        if self.now < moment {
            self.wake_at(moment);
        }
        self.now >= moment
    }

    pub fn wake_at(self, moment: Time) {
        self.wake.set(Some(self.wake.get().map_or(moment, |wake| wake.min(moment))));
    }

    pub fn call(self, key: &CallKey) -> Option<&'a Call> {
        self.picture.calls.get(key)
    }

    /// Why the call's last attempt failed, if it did.
    pub fn error(self, key: &CallKey) -> Option<&'a String> {
        self.call(key)?.error.as_ref()
    }

    /// The same, once more than `tolerated` attempts in a row have failed.
    pub fn lasting_error(self, key: &CallKey, tolerated: u32) -> Option<&'a String> {
        self.call(key).filter(|call| call.failures > tolerated)?.error.as_ref()
    }

    pub fn answer(self, action: &Action) -> Option<&'a Answer> {
        self.call(&action.key())?.answer.as_ref()
    }

    pub fn is_in_flight(self, key: &CallKey) -> bool {
        self.call(key).is_some_and(|call| call.in_flight)
    }

    /// Whether a write is in flight, or has happened and is not yet in the object at `version`.
    pub fn is_writing(self, key: &CallKey, version: u64) -> bool {
        self.call(key).is_some_and(|call| call.in_flight || call.written > version)
    }

    /// Whether this view of the pod lacks a write of ours.
    pub fn is_changing(self, pod: &Pod) -> bool {
        self.is_writing(&CallKey::change_pod(&pod.id), pod.version)
    }

    /// What we have done to the pod in this drain.
    pub fn history(self, pod: &Pod) -> Option<&'a PodHistory> {
        self.picture.history.get(&pod.id.uid)
    }

    /// Whether the pod has ended or has been told to stop, even if no watch shows that yet.
    pub fn is_stopping(self, pod: &Pod) -> bool {
        !pod.is_running() || self.history(pod).is_some_and(|history| history.stopped.is_some())
    }

    /// The pods on that node, as far as they are watched.
    pub fn pods_on(self, node: &str) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let objects = self.picture.views.get(&Query::pods_on(node)).and_then(|view| view.objects.as_ref());
        objects.into_iter().flat_map(|objects| objects.values().filter_map(Pod::from_object))
    }

    /// Another drainer's request for a running pod, until it lapses.
    pub fn request(self, pod: &Pod) -> Option<EvictionRequest> {
        let request = pod.request.filter(|_| self.policy.assist && pod.is_running() && !pod.stays())?;
        (!self.reached(request.lapses()) && request.is_live(self.now)).then_some(request)
    }

    /// Whether we have set the pod not ready for its eviction, even if its kubelet has just undone that.
    pub fn is_in_endpoint_hold(self, pod: &Pod) -> bool {
        let began = self.history(pod).and_then(|history| history.endpoint_hold.began);
        pod.is_set_not_ready || began.is_some_and(|began| !self.reached(began + KUBELET_SYNC))
    }

    /// When we last told a replica in that namespace to stop.
    pub fn last_stop_in(self, namespace: &str) -> Option<Time> {
        let histories = self.picture.history.values();
        histories
            .filter(|history| history.workload.as_ref().is_some_and(|(of, _)| of == namespace))
            .filter_map(|history| history.stopped)
            .max()
    }

    /// When a PodDisruptionBudget last refused the pod's eviction, and that budget's version.
    pub fn refusal(self, pod: &Pod) -> Option<(Time, Option<u64>)> {
        self.history(pod)?.refused
    }
}
