// The views, by the first part of their address. Those with an icon are in the navigation.
//
// A view is a function of a `Page`. It returns `load`, which fetches, and `render`, which describes what was fetched.

import { agentView } from "./views/agent.js";
import { agentsView } from "./views/agents.js";
import { callsView } from "./views/calls.js";
import { gpusView } from "./views/gpus.js";
import { jobView } from "./views/job.js";
import { jobsView } from "./views/jobs.js";
import { overviewView } from "./views/overview.js";
import { taskView } from "./views/task.js";
import { tasksView } from "./views/tasks.js";
import { traceView } from "./views/trace.js";
import { tryView } from "./views/try.js";

export const SECTIONS = new Map([
  ["", { title: "Overview", icon: "overview", all: overviewView }],
  ["agents", { title: "Agents", icon: "agents", all: agentsView, one: agentView }],
  ["calls", { title: "Calls", icon: "calls", all: callsView, needsToken: true }],
  ["traces", { title: "Calls", one: traceView }],
  ["tasks", { title: "Tasks", icon: "tasks", all: tasksView, one: taskView, needsToken: true }],
  ["jobs", { title: "Jobs", icon: "jobs", all: jobsView, one: jobView, needsToken: true }],
  ["gpus", { title: "GPUs", icon: "gpus", all: gpusView, needsToken: true }],
  ["try", { title: "Try", icon: "try", all: tryView, makesCalls: true }],
]);
