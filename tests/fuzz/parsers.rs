//! Feeds every parser of outside text the same bytes. They are included by path, so that the fuzzer need
//! not build and instrument the AWS and Kubernetes clients.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src"]
mod agent {
    pub mod model;
}

use agent::model::{self, names, notice, time};
use notice::metadata::Topic;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let now = time::Time::default();
    let mut notices: Vec<_> = notice::message::read(text, now).into_iter().flatten().map(|to| to.notice).collect();
    for topic in [Topic::Spot, Topic::Lifecycle, Topic::Rebalance, Topic::Maintenance] {
        notices.extend(topic.read(text, now).into_iter().flatten());
    }
    for notice in notices {
        let stored: notice::Notice =
            serde_json::from_str(&serde_json::json!(notice).to_string()).expect("a notice can be read back");
        assert!(stored == notice && "notice-".len() + notice.key().len() <= 63);
    }
    let annotations = [names::SURGE, names::MAX_SURGE, names::MIN_AVAILABLE, names::WAIT]
        .map(|name| (name.to_owned(), text.to_owned()));
    model::PodAnnotations::read(&annotations.into());
    time::Time::parse(text);
    let _ = serde_json::from_str::<model::Saved>(text);
});
