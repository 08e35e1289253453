//! This machine's clock, and how far its Kubernetes identity is confined.

use jiff::SignedDuration;

use super::Finding;
use crate::k8s::Kubernetes;
use crate::model::clock;
use crate::model::time::spell;

const TOLERATED: SignedDuration = SignedDuration::from_secs(5);
/// Most AWS services refuse a signature that is further out.
const SIGNATURE_LIMIT: SignedDuration = SignedDuration::from_mins(5);

/// It needs an answer from IMDS or Kubernetes to have come.
pub fn check_clocks() -> Finding {
    let off = |whose: &str, lead: SignedDuration| {
        format!("{whose} clock is {} {}", spell(lead.unsigned_abs()), if lead.is_positive() { "fast" } else { "slow" })
    };
    let fix = "run chrony or another time service there";
    match (clock::system_lead(), clock::api_server_lead()) {
        (own, _) if own.abs() > SIGNATURE_LIMIT => {
            Finding::failed("Clock", off("this machine's", own) + ", so AWS may refuse its calls", fix)
        }
        (own, _) if own.abs() > TOLERATED => Finding::warning("Clock", off("this machine's", own), fix),
        (_, theirs) if theirs.abs() > TOLERATED => Finding::warning("Clock", off("the API server's", theirs), fix),
        _ => Finding::ok("Clock", "no skew was seen"),
    }
}

pub async fn check_confinement(kubernetes: &Kubernetes, node: &str) -> Finding {
    match kubernetes.may_label_freely(node).await {
        Ok(false) => Finding::ok("Identity", "it is confined"),
        Ok(true) => Finding::warning(
            "Identity",
            "the admission policy does not confine it, so it can change any Node or pod",
            "turn on admissionPolicy.enabled, and under systemd use an identity that names its node (docs/install.md)",
        ),
        Err(failure) => Finding::skipped("Identity", failure),
    }
}
