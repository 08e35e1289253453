//! EC2's one call.

use super::signed::{Service, texts};
use super::{Aws, Failure};

impl Aws {
    /// Such as `running` or `stopping`.
    pub async fn instance_state(&self, instance: &str) -> Result<String, Failure> {
        let answer = self.query(Service::Ec2, "DescribeInstances", &[("InstanceId.1", instance)]).await?;
        let state = answer.find("<instanceState>").and_then(|start| texts(&answer[start..], "name").next());
        state.ok_or_else(|| Failure::unanswered("the answer has no state"))
    }
}
