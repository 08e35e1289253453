//! The annotations by which people steer a drain.

use std::collections::BTreeMap;
use std::time::Duration;

use super::time::{parse_duration, parse_long_duration, seconds};
use super::{Amount, names, parse_switch};

/// What a pod's annotations ask for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodAnnotations {
    pub surge: Option<bool>,
    pub max_surge: Option<Amount>,
    pub min_available: Option<Amount>,
    pub endpoint_hold: Option<Duration>,
    pub wait: Option<WaitPolicy>,
    pub do_not_disrupt: Option<WaitPolicy>,
    pub safe_to_evict: Option<bool>,
    pub mistakes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitPolicy {
    UntilFinished,
    For(Duration),
}

impl PodAnnotations {
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let mut reader = AnnotationReader { annotations, mistakes: Vec::new() };
        Self {
            surge: reader.read(names::SURGE, parse_switch),
            max_surge: reader.read(names::MAX_SURGE, str::parse),
            min_available: reader.read(names::MIN_AVAILABLE, Amount::parse_part),
            endpoint_hold: reader.read(names::ENDPOINT_HOLD, parse_endpoint_hold),
            wait: reader.read_wait_policy(names::WAIT),
            do_not_disrupt: reader.read_wait_policy(names::DO_NOT_DISRUPT),
            // The cluster autoscaler has other values for it.
            safe_to_evict: annotations.get(names::SAFE_TO_EVICT).and_then(|text| parse_switch(text).ok()),
            mistakes: reader.mistakes,
        }
    }
}

/// Reads annotations, and collects what is wrong with them.
pub struct AnnotationReader<'a> {
    pub annotations: &'a BTreeMap<String, String>,
    pub mistakes: Vec<String>,
}

impl AnnotationReader<'_> {
    pub fn read<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let value = self.annotations.get(name)?;
        let mistake = |why: String| format!("{name}: \"{value:.60}\" is {why}; the default is used");
        parse(value).map_err(|why| self.mistakes.push(mistake(why))).ok()
    }

    /// A number with an unknown unit may be meant as a long wait, which must not become none.
    fn read_wait_policy(&mut self, name: &str) -> Option<WaitPolicy> {
        let value = self.annotations.get(name)?;
        if value.trim_start().starts_with(|first: char| first.is_ascii_digit())
            && let Err(why) = parse_wait_policy(value)
        {
            self.mistakes.push(format!("{name}: \"{value:.60}\" is {why}; the pod is left to finish"));
            return Some(WaitPolicy::UntilFinished);
        }
        self.read(name, parse_wait_policy).flatten()
    }
}

pub fn parse_endpoint_hold(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|hold| *hold <= seconds(8))
        .ok_or_else(|| "longer than 8s, and the kubelet sets a pod ready again every 10s".into())
}

fn parse_wait_policy(text: &str) -> Result<Option<WaitPolicy>, String> {
    match parse_switch(text) {
        Ok(wanted) => Ok(wanted.then_some(WaitPolicy::UntilFinished)),
        Err(_) => parse_long_duration(text).map(|duration| Some(WaitPolicy::For(duration))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotations(annotations: &[(&str, &str)]) -> PodAnnotations {
        PodAnnotations::read(&annotations.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect())
    }

    #[test]
    fn case_and_spaces_do_not_matter() {
        let read = annotations(&[(names::SURGE, " False\n"), (names::MIN_AVAILABLE, "75 %"), (names::WAIT, "10M")]);
        assert_eq!((read.surge, read.min_available), (Some(false), Some(Amount::Percent(75))));
        assert_eq!(read.wait, Some(WaitPolicy::For(Duration::from_secs(600))));
        assert_eq!(read.mistakes, [""; 0]);
    }

    #[test]
    fn a_long_wait_never_becomes_none() {
        let wait = |text: &str| annotations(&[(names::DO_NOT_DISRUPT, text)]).do_not_disrupt;
        for (text, hours) in
            [("1d", 24), ("8760h", 8760), ("1D 12h", 36), ("2 weeks", 336), ("1y", 8760), ("86400", 24)]
        {
            assert_eq!(wait(text), Some(WaitPolicy::For(Duration::from_hours(hours))), "{text}");
        }
        for text in ["99999999999999999999h", "1.5d", "3 fortnights"] {
            assert_eq!(wait(text), Some(WaitPolicy::UntilFinished), "{text}");
        }
    }

    #[test]
    fn each_mistake_is_named_and_gives_the_default() {
        let read = annotations(&[(names::MAX_SURGE, "-1"), (names::MIN_AVAILABLE, "150%"), (names::WAIT, "a while")]);
        assert_eq!((read.max_surge, read.min_available, read.wait), (None, None, None));
        assert_eq!(read.mistakes.len(), 3);
        assert_eq!(read.mistakes[1], "lastcall/min-available: \"150%\" is more than 100%; the default is used");
    }
}
