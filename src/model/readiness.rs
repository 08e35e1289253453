//! Since when a pod has been ready, by our clock. Its kubelet writes that by its own, which may be wrong.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Pod;
use super::time::{Time, seconds};

/// A kubelet's time is cut to the second, and takes a moment to reach a watch.
const TOLERATED: Duration = seconds(5);

/// By UID, for the pods whose time was not believed: what the kubelet wrote, and what stands in for it.
#[derive(Clone, Debug, Default)]
pub struct Readiness(BTreeMap<String, (Time, Time)>);

impl Readiness {
    /// Returns a better time, if there is one. `before` is the pod as the same watch last showed it.
    pub fn correct(&mut self, pod: &Pod, before: Option<&Pod>, now: Time) -> Option<Time> {
        let written = pod.ready_since?;
        if let Some((_, corrected)) = self.0.get(&pod.id.uid).filter(|(known, _)| *known == written) {
            return Some(*corrected);
        }
        let has_just_turned = before.is_some_and(|before| before.ready_since.is_none());
        let earliest = if has_just_turned { now } else { pod.created.min(now) };
        let corrected = Some(written.clamp(earliest, now))
            .filter(|_| written + TOLERATED < earliest || written > now + TOLERATED)?;
        self.0.insert(pod.id.uid.clone(), (written, corrected));
        Some(corrected)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelets_time_is_believed_only_where_it_could_be_true() {
        let at = |second: u64| Time::default() + seconds(second);
        let pod = |ready: Option<u64>| Pod { created: at(900), ready_since: ready.map(at), ..Pod::default() };
        let correct =
            |ready: u64, before: Option<&Pod>| Readiness::default().correct(&pod(Some(ready)), before, at(1000));
        assert_eq!(
            [998, 820, 1180].map(|ready| correct(ready, Some(&pod(None)))),
            [None, Some(at(1000)), Some(at(1000))]
        );
        assert_eq!([950, 820, 1180].map(|ready| correct(ready, None)), [None, Some(at(900)), Some(at(1000))]);

        let mut readiness = Readiness::default();
        readiness.correct(&pod(Some(1180)), None, at(1000));
        assert_eq!(readiness.correct(&pod(Some(1180)), None, at(1030)), Some(at(1000)));
    }
}
