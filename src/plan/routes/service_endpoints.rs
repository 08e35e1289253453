//! The route through a Service's endpoints.

use std::collections::BTreeMap;

use super::backend::Backend;
use super::route::{Route, Scope};
use crate::model::{Endpoints, Filter, Kind, Pod, Query, Selector, Service, names};
use crate::plan::fact::Fact;
use crate::plan::inputs::Inputs;
use crate::plan::planner::Reader;

pub struct ServiceEndpoints;

impl Route for ServiceEndpoints {
    fn scope(&self) -> Scope {
        Scope::Kubernetes
    }

    fn serves(&self, _: Inputs<'_>, backend: &Backend<'_>) -> Fact<bool> {
        Ok(!backend.services.is_empty())
    }

    fn read_healthy<'a>(
        &self,
        reader: &mut Reader<'a>,
        backend: &Backend<'a>,
        mut replicas: Vec<&'a Pod>,
    ) -> Fact<Vec<&'a Pod>> {
        let endpoints = ready_endpoints(reader, &backend.pod.id.namespace, &backend.services)?;
        for (service, ready) in backend.services.iter().zip(endpoints) {
            replicas.retain(|replica| ready.contains_key(replica.id.uid.as_str()) || !service.selects(replica));
        }
        Ok(replicas)
    }
}

/// For each Service, the node of each of its ready endpoints, by pod UID.
pub fn ready_endpoints<'a>(
    reader: &mut Reader<'a>,
    namespace: &str,
    services: &[&Service],
) -> Fact<Vec<BTreeMap<&'a str, &'a str>>> {
    let of_service = |service: &&Service| {
        let selector = Selector::equal([(names::SERVICE_LABEL.to_owned(), service.name.clone())]);
        let query = Query::new(Kind::Endpoints, namespace, Filter::Labelled(selector));
        let slices = reader.watch::<Endpoints>(query, "EndpointSlices").current()?;
        Ok(slices.into_iter().flat_map(|slice| &slice.ready).map(|(uid, node)| (uid.as_str(), node.as_str())).collect())
    };
    // Each watch is started before any is awaited.
    services.iter().map(of_service).collect::<Vec<_>>().into_iter().collect()
}
