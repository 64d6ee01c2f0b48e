//! Routes for deployments.

use waggon_model::{AllocId, DeploymentAction};
use waggon_protocol::Error;
use waggon_protocol::deployments::*;

use crate::exchange::Exchange;
use crate::table::Table;

pub(super) fn add(table: &mut Table) {
    table.list("/v1/deployments", |http| {
        Ok(ListDeployments { scope: http.scope(), prefix: http.id_prefix()? })
    });
    table.get("/v1/deployment/{}", |http| Ok(GetDeployment(http.path(0)?)));
    table.get("/v1/deployment/allocations/{}", |http| Ok(ListDeploymentAllocs(http.path(0)?)));
    table.put("/v1/deployment/fail/{}", |http| control(DeploymentAction::Fail, http));
    table.put("/v1/deployment/pause/{}", |http| {
        let pause = http.member_or_default("Pause")?;
        control(if pause { DeploymentAction::Pause } else { DeploymentAction::Resume }, http)
    });
    table.put("/v1/deployment/promote/{}", |http| {
        let groups: Vec<_> = http.member_or_default("Groups")?;
        match (http.member_or_default("All")?, groups.is_empty()) {
            (true, _) => control(DeploymentAction::Promote(Vec::new()), http),
            (false, false) => control(DeploymentAction::Promote(groups), http),
            (false, true) => Err(Error::invalid("set All, or name the Groups to promote")),
        }
    });
    table.put("/v1/deployment/allocation-health/{}", |http| {
        let mut verdicts = Vec::new();
        for (member, healthy) in [("HealthyAllocationIDs", true), ("UnhealthyAllocationIDs", false)]
        {
            let allocs: Vec<AllocId> = http.member_or_default(member)?;
            verdicts.extend(allocs.into_iter().map(|alloc| (alloc, healthy)));
        }
        if verdicts.is_empty() {
            return Err(Error::invalid("name at least one healthy or unhealthy allocation"));
        }
        control(DeploymentAction::Judge(verdicts), http)
    });
}

fn control(action: DeploymentAction, http: &Exchange) -> Result<ControlDeployment, Error> {
    Ok(ControlDeployment { deployment: http.path(0)?, action })
}
