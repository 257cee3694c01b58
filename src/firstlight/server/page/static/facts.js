// What runs the model: the rungs, the hardware and the weights.

import { byId, html, setChildren } from "./dom.js";
import { bytes, count, duration } from "./format.js";

export function showFacts({ model, engine, version, phase_seconds: seconds }) {
  const startS = Object.values(seconds).reduce((sum, each) => sum + each, 0);
  const skipped = [...new Set(engine.replicas.flatMap((replica) => replica.skipped_rungs))];
  const rows = [
    ["Kernels", rungsInUse(engine.replicas)],
    skipped.length && ["Struck out", skipped.map((rung) => html("span", { class: "rung struck" }, rung))],
    ["Runs on", engine.hardware],
    ["Weights", `${bytes(model.weight_bytes)} of ${model.weights}`],
    ["Context", count(model.context, "token")],
    ["Started in", duration(startS)],
    engine.num_restarts && ["Recovered", count(engine.num_restarts, "time")],
    ["Version", version],
  ];
  const nodes = rows.filter(Boolean).flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]);
  setChildren(byId("facts"), nodes);
}

function rungsInUse(replicas) {
  const names = replicas.map((replica) => (replica.is_ready ? replica.rung : `${replica.rung}, not running`));
  return [...new Set(names)].map((name) => {
    const times = replicas.length > 1 && ` × ${names.filter((other) => other === name).length}`;
    return html("span", { class: "rung" }, name, times);
  });
}
