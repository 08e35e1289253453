//! The connected adapters, with the settings that they are used under.

use std::sync::Arc;

use crate::aws::Aws;
use crate::aws::imds::Imds;
use crate::config::Config;
use crate::consul::Consul;
use crate::fleet::load_balancers::Candidates;
use crate::fleet::load_balancers::protocol::Publication;
use crate::k8s::Kubernetes;
use crate::model::Policy;
use crate::model::names::SHARED;
use crate::report::Reporter;

pub struct Services {
    pub policy: Policy,
    pub kubernetes: Kubernetes,
    pub aws: Aws,
    /// Only an agent is on the instance.
    pub imds: Option<Imds>,
    pub consul: Option<Arc<Consul>>,
    pub reporter: Reporter,
}

impl Services {
    pub async fn connect(
        config: &Config,
        kubernetes: Kubernetes,
        imds: Option<Imds>,
        region: Option<String>,
        reporter: Reporter,
    ) -> Arc<Self> {
        let (policy, consul) = (config.policy.clone(), config.consul.clone());
        let aws = if imds.is_some() { Aws::connect(region).await } else { Aws::connect_in(region).await };
        Arc::new(Self { policy, kubernetes, aws, imds, consul, reporter })
    }
}

/// What the fleet knows of the load balancers, which is nothing if the ConfigMap cannot be read.
pub async fn candidates(kubernetes: &Kubernetes) -> Candidates {
    Publication::read(&kubernetes.config_map(SHARED).await.unwrap_or_default().entries).candidates
}
