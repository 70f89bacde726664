"use strict";
// Whatever a device wrote goes into the page through `make`, and so only ever as text.
const $ = (id) => document.getElementById(id);
const { fleet, devices } = JSON.parse($("data").textContent);
const ROWS = 100; // at a time: a phone takes seconds to lay out thousands

const NAMES = { ok: "OK", "same-id": "Same ID" };
const TONES = { ok: "good", "on-trial": "busy", waiting: "soon", replaced: "gone", retired: "gone" };
const GRAVE = ["forged", "two-cards", "replayed", "silent-in-trial", "silent", "unhealthy", "fell-back"];
const nameOf = (state) => NAMES[state] ?? state[0].toUpperCase() + state.slice(1).replaceAll("-", " ");
const toneOf = (state) => TONES[state] ?? (GRAVE.includes(state) ? "bad" : "warn");
const number = (count) => count.toLocaleString("en");
const some = (count) => `${number(count)} ${count === 1 ? "device" : "devices"}`;
const labelOf = (device) => device.device_id ?? device.object;
const plain = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replaceAll("ß", "ss");
const when = (time) => new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

// Control characters, and those that turn the direction of the text around, are spelled out.
const visible = (text) =>
  text.replace(/[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

function make(tag, classes, ...children) {
  const element = document.createElement(tag);
  if (classes) element.className = classes;
  element.append(...children.filter(Boolean).map((child) => (child instanceof Node ? child : visible(String(child)))));
  return element;
}

function button(classes, action, ...children) {
  const element = make("button", classes, ...children);
  element.addEventListener("click", action);
  return element;
}

function span(seconds) {
  if (seconds < 7200) return `${Math.max(0, Math.floor(seconds / 60))} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

function segment(tone, count, total, title) {
  const element = make("span", tone);
  element.style.width = `${(100 * count) / total}%`;
  element.title = `${title}: ${some(count)}`;
  return element;
}

// Shows the first few, and the others on request.
function fill(parent, items, first, render) {
  parent.append(...items.slice(0, first).map(render));
  if (items.length <= first) return;
  const more = button("wide", () => (more.remove(), fill(parent, items.slice(first), 20, render)), `${number(items.length - first)} more`);
  parent.append(more);
}

// The table

const byName = new Intl.Collator("en", { numeric: true }).compare;
const versions = Object.fromEntries(fleet.versions.map((version, at) => [`v${version}`, -at]));
const rankOf = (device) => versions[`v${device.running}`] ?? -fleet.versions.length;
const COLUMNS = [
  ["Device", (a, b) => byName(labelOf(a), labelOf(b))],
  ["State", (a, b) => a.at - b.at],
  ["Running", (a, b) => rankOf(a) - rankOf(b)],
  ["Last seen", (a, b) => (a.last_seen ?? 0) - (b.last_seen ?? 0)],
  ["Why"],
];
const view = { column: 1, sign: 1, filter: null, sorted: devices, found: [] };

function textOf(device) {
  const { notes = {}, fields = {}, attention = [], fallback } = device;
  const parts = ["hostname", "running", "channel", "board", "state", "key", "waiting"].map((name) => device[name]);
  parts.push(labelOf(device), ...Object.values(notes), ...Object.values(fields), fallback?.line);
  return plain([...parts, ...attention.flatMap(({ state, text }) => [state, text])].join("\n"));
}

function whyOf(device) {
  const pending = device.trial ? `of ${device.trial}` : (device.waiting ?? (device.staged && `${device.staged} is staged`));
  if (device.attention) return device.attention[0].text;
  return device.state === "on-trial" ? `the trial ${pending}` : device.state === "waiting" && pending;
}

function row(device) {
  const host = device.hostname !== device.device_id && device.hostname;
  const about = [...Object.values(device.notes ?? {}), host, device.key && !device.vote && "no vote"].filter(Boolean);
  const why = whyOf(device);
  const line = device.state === "fell-back" && device.fallback.line;
  const others = device.attention?.slice(1).map(({ state }) => nameOf(state).toLowerCase()).join(", ");
  const element = make(
    "tr", "",
    make("td", "", make("button", "brief", labelOf(device)), make("div", "dim brief", about.join(" · "))),
    make("td", "", make("span", `dot ${toneOf(device.state)}`, nameOf(device.state))),
    make("td", "", device.running && make("span", "brief", device.running)),
    make("td", "dim", device.last_seen ? `${span(fleet.time - device.last_seen)} ago` : "never"),
    make("td", "dim", why && make("div", "brief", why), line && make("code", "brief", line), others && make("div", "", `also: ${others}`)),
  );
  element.addEventListener("click", () => showDetails(device));
  return element;
}

function showMore() {
  const shown = $("rows").children.length;
  $("rows").append(...view.found.slice(shown, shown + ROWS).map(row));
  const left = view.found.length - $("rows").children.length;
  $("more").hidden = !left;
  $("more").textContent = `Show ${number(Math.min(left, ROWS))} more of ${number(left)}`;
}

function refresh() {
  const words = plain($("search").value).split(/\s+/).filter(Boolean);
  const matches = (device) => words.every((word) => (device.text ??= textOf(device)).includes(word));
  view.found = view.sorted.filter((device) => (!view.filter || view.filter.test(device)) && matches(device));
  $("found").textContent = `${number(view.found.length)} of ${number(devices.length)} listed`;
  $("filter").hidden = !view.filter;
  $("filter").textContent = view.filter ? `${visible(view.filter.name)} ✕` : "";
  for (const chip of $("states").children) chip.setAttribute("aria-pressed", chip.dataset.name === view.filter?.name);
  [...$("titles").children].forEach((title, at) => {
    title.ariaSort = at !== view.column ? null : view.sign > 0 ? "ascending" : "descending";
  });
  $("rows").replaceChildren();
  showMore();
}

function sortBy(column) {
  view.sign = column === view.column ? -view.sign : 1;
  view.column = column;
  view.sorted = [...devices].sort((a, b) => view.sign * COLUMNS[column][1](a, b));
  refresh();
}

const only = (name, test) => () => {
  view.filter = view.filter?.name === name ? null : { name, test };
  $("search").value = "";
  refresh();
  if (view.filter) $("list").scrollIntoView();
};

// One device

function facts(title, pairs) {
  const known = pairs.filter(([, value]) => value);
  if (!known.length) return [];
  return [make("h3", "", title), make("dl", "", ...known.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]))];
}

function showDetails(device) {
  const { attention = [], fallback, free = {} } = device;
  const finding = ({ state, text }) => make("p", `finding ${toneOf(state)}`, make("b", "", nameOf(state)), text && ` ${text}`);
  const line = (text) => make(fallback.line && text.includes(fallback.line) ? "mark" : "span", "", `${text}\n`);
  $("name").textContent = visible(labelOf(device));
  $("facts").replaceChildren(
    ...(attention.length ? attention : [{ state: device.state, text: whyOf(device) }]).map(finding),
    ...(fallback?.log.length ? [make("h3", "", `The last lines of release ${fallback.version}`), make("pre", "", ...fallback.log.map(line))] : []),
    ...facts("Notes", Object.entries(device.notes ?? {})),
    ...facts("Releases", [
      ["Running", device.running], ["Default", device.default !== device.running && device.default],
      ["Booted", device.booted], ["Staged", device.staged && [device.staged, device.live].filter(Boolean).join(", which ")],
      ["On trial", device.trial], ["Waiting", device.waiting], ["Health checks", device.health],
      ["Channel", device.channel], ["Index's serial", device.serial], ["abupdate", device.abupdate],
    ]),
    ...facts("Requests", (device.requests ?? []).map(({ kind, key, state, message }) => [`${kind}, by ${key}`, message ? `${state}: ${message}` : state])),
    ...facts("Device", [
      ["Last seen", device.last_seen ? when(device.last_seen) : "never"], ["Host name", device.hostname],
      ["Board", device.board], ["Kind", device.compatible],
      ["Free", Object.entries(free).map(([name, share]) => `${name} ${share}%`).join(", ")], ["Disk errors", device.disk_errors],
      ["Last backup", device.backed_up && when(device.backed_up)],
      ["Vote", device.vote ? "yes" : "no"], ["Key", device.key], ["Object", device.object],
    ]),
    ...facts("From the application", Object.entries(device.fields ?? {})),
  );
  $("details").showModal();
}

// The whole fleet

function showStates() {
  const age = Date.now() / 1000 - fleet.time;
  $("read").append(`As of ${when(fleet.time)}`, age > 86400 ? make("span", "old", `, ${span(age)} ago`) : "");
  const needs = `${number(fleet.attention)} ${fleet.attention === 1 ? "needs" : "need"} attention`;
  const headline = devices.length ? `${some(fleet.total)}, ${fleet.attention ? needs : "all is well"}` : "No device has reported yet";
  $("headline").textContent = headline;
  document.title = `Fleet: ${headline}`;
  const states = fleet.order.filter((state) => fleet.states[state]);
  for (const tone of ["bad", "warn", "busy", "soon", "good", "gone"]) {
    const own = states.filter((state) => toneOf(state) === tone);
    const count = own.reduce((sum, state) => sum + fleet.states[state], 0);
    if (count) $("health").append(segment(tone, count, devices.length, own.map(nameOf).join(", ")));
  }
  for (const state of states) {
    const action = only(nameOf(state), (device) => device.state === state);
    const chip = button(`chip dot ${toneOf(state)}`, action, make("b", "", number(fleet.states[state])), ` ${nameOf(state)}`);
    chip.dataset.name = nameOf(state);
    $("states").append(chip);
  }
  if (fleet.without_vote) {
    const action = only("No vote", (device) => device.key && !device.vote);
    $("votes").append(button("link", action, `No vote in rollouts: ${some(fleet.without_vote)}`), ", whose keys are in no ledger and have not been accepted.");
  }
}

const STAGES = [["running", "good", "running"], ["on_trial", "busy", "on trial"], ["staged", "soon", "staged"], ["failed", "bad", "failed"]];

function releaseChart(rollout, release) {
  const stages = STAGES.filter(([stage]) => release[stage]);
  const bar = make("div", "bar", ...stages.map(([stage, tone, title]) => segment(tone, release[stage], rollout.devices, title)));
  const isPartial = !release.withdrawn && release.offered !== null && release.offered < 100;
  if (isPartial) bar.appendChild(make("i")).style.left = `${release.offered}%`;
  const offer = release.withdrawn ? "withdrawn" : release.offered !== null && `offered to ${release.offered}%`;
  const legend = stages.map(([stage, tone, title]) => {
    const test = (device) =>
      (device.channel ?? "") === rollout.channel && (device.compatible ?? "") === rollout.compatible &&
      device.stages?.some(([version, own]) => version === release.version && own === stage);
    const name = [rollout.channel, release.version, title].join(" ").trim();
    return button(`dot ${tone}`, only(name, test), `${number(release[stage])} ${title}`);
  });
  return make(
    "div", "release",
    make("div", "split", make("b", "", release.version), make("span", release.withdrawn ? "old" : "dim offer", isPartial && make("i"), offer)),
    bar,
    make("div", "legend", ...(legend.length ? legend : [make("span", "dim", "on no device yet")])),
  );
}

function rolloutChart(rollout) {
  const title = [rollout.channel || "no channel", rollout.compatible, some(rollout.devices)].join(" · ");
  const chart = make("div", "", make("h3", "", title));
  fill(chart, rollout.releases, 4, (release) => releaseChart(rollout, release));
  return chart;
}

function failureCard(failure) {
  const { state, version, reason, lines } = failure;
  const title = `${nameOf(state)} ${{ "fell-back": "from", "silent-in-trial": "of" }[state] ?? "on"} ${version}`;
  const own = new Set(failure.devices);
  const names = failure.devices.slice(0, 3).map((at) => labelOf(devices[at])).join(", ");
  const action = only(`${title}: ${reason}`, (device) => own.has(device.at));
  return make(
    "div", `failure ${toneOf(state)}`,
    make("div", "split", make("b", "", title), make("span", "dim", some(own.size))),
    make("p", "", reason),
    ...lines.map((each) => make("pre", "", each.devices < own.size && make("b", "", `${number(each.devices)}× `), each.line)),
    button("link", action, names, own.size > 3 && ` and ${number(own.size - 3)} more`),
  );
}

devices.forEach((device, at) => (device.at = at));
showStates();
fill($("rollouts"), fleet.rollouts, 3, rolloutChart);
fill($("failures"), fleet.failures, 4, failureCard);
$("rollouts").hidden = !fleet.rollouts.length;
$("failures").hidden = !fleet.failures.length;
$("titles").append(...COLUMNS.map(([title, order], at) => make("th", "", order ? button("", () => sortBy(at), title) : title)));
$("search").addEventListener("input", refresh);
$("find").addEventListener("click", () => ($("list").scrollIntoView(), $("search").focus()));
$("more").addEventListener("click", showMore);
$("filter").addEventListener("click", () => ((view.filter = null), refresh()));
$("close").addEventListener("click", () => $("details").close());
refresh();
