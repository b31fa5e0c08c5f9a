// Every page works without this. It adds a slider that acts at once, a word while a page loads,
// and progress that keeps itself up to date.
const busy = document.getElementById("busy");

function announce(address) {
  const loads = /[?&](model|edge|whole)=[^&#]/.test(address) || /\/try\?.*text=[^&#]/.test(address);
  const stays = address.split("#")[0] === location.href.split("#")[0];
  if (!stays) busy.textContent = loads ? "Running the model, which first has to load…" : "Loading…";
}

addEventListener("click", (event) => {
  const link = event.target.closest("a:not([download])");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    announce(new URL(link.getAttribute("href"), location).href);
  }
});
addEventListener("submit", ({ target }) => {
  const given = new URLSearchParams(new FormData(target));
  announce(new URL(`?${given}`, target.action).href);
});
addEventListener("formdata", ({ formData }) => {
  for (const name of new Set(formData.keys())) {
    if (formData.getAll(name).every((value) => value === "")) formData.delete(name);
  }
});
addEventListener("pageshow", () => (busy.textContent = ""));

const slider = document.querySelector("input[name=shown][type=range]");

function withShown(address) {
  const url = new URL(address, location);
  url.searchParams.set("shown", slider.value);
  return url.href;
}

slider?.addEventListener("input", () => {
  slider.nextElementSibling.value = slider.value;
  for (const edge of document.querySelectorAll("#network [data-at]")) {
    edge.setAttribute("display", Number(edge.dataset.at) < slider.valueAsNumber ? "inline" : "none");
  }
});
slider?.addEventListener("change", () => {
  history.replaceState(null, "", withShown(location.href));
  for (const link of document.querySelectorAll("main a")) {
    const address = new URL(link.getAttribute("href"), location);
    if (address.pathname === location.pathname) link.setAttribute("href", withShown(address));
  }
  for (const form of document.forms) {
    if (!form.elements.shown) form.insertAdjacentHTML("beforeend", '<input type="hidden" name="shown">');
    form.elements.shown.value = slider.value;
  }
});

// A field that the user has changed and not yet sent is kept. The others follow the page.
addEventListener("input", ({ target }) => (target.dataset.edited = ""));

function keepForm(form, fresh) {
  for (const field of form.querySelectorAll("[id]:not([data-edited])")) {
    field.value = fresh.querySelector(`[id="${field.id}"]`)?.value ?? field.value;
  }
  fresh.replaceWith(form);
}

// What the user has opened, scrolled or chosen stays as it is.
function renew(fresh) {
  const main = document.querySelector("main");
  const within = (root, id) => [...root.querySelectorAll(`[id="${id}"] :is(details, a, [tabindex])`)];
  let focused;
  if (main.querySelector("#more") && fresh.querySelector("#more")) {
    fresh.querySelector("#more").open = main.querySelector("#more").open;
    if (document.activeElement.matches("#more > summary")) focused = fresh.querySelector("#more");
  }
  for (const { id } of main.querySelectorAll("section")) {
    const after = within(fresh, id);
    within(main, id).forEach((element, n) => {
      if (!after[n]) return;
      if (element.open) after[n].open = true;
      if (element.contains(document.activeElement)) focused = after[n];
      if (element.scrollLeft) requestAnimationFrame(((x) => () => (after[n].scrollLeft = x))(element.scrollLeft));
    });
    const [form, renewed] = [main, fresh].map((root) => root.querySelector(`[id="${id}"] form`));
    if (form?.contains(document.activeElement)) focused = document.activeElement;
    if (form && renewed) keepForm(form, renewed);
  }
  main.replaceWith(fresh);
  (focused?.querySelector("summary") ?? focused)?.focus({ preventScroll: true });
}

const read = async (address) => (await fetch(address)).text();
const isSelecting = () => !getSelection().isCollapsed && getSelection().containsNode(document.querySelector("main"), true);

// A run that is going changes all the time. A finished one may yet be retried or appended to.
async function isOutOfDate() {
  const { state } = document.querySelector("main").dataset;
  return Boolean(document.querySelector(".live")) || (await read(`state${location.search}`)) !== state;
}

// The whole page is renewed, so that all its figures are of one moment. Returns what to tell.
async function catchUp() {
  const paused = "Not updated while text is selected.";
  if (!(await isOutOfDate())) return "";
  if (isSelecting()) return paused;
  const page = new DOMParser().parseFromString(await read(location.href), "text/html");
  const error = page.querySelector("#error .error");
  if (error) return error.textContent;
  if (isSelecting()) return paused;
  renew(page.querySelector("main"));
  return "";
}

async function keepUp() {
  if (!document.querySelector(".live, main[data-state]")) return;
  const began = performance.now();
  if (!document.hidden && !document.querySelector("select:focus:hover")) {
    const said = await catchUp().catch(() => "The explorer does not answer, so this may be out of date.");
    if (!busy.textContent.endsWith("…")) busy.textContent = said; // Or another page is loading.
  }
  setTimeout(keepUp, Math.max(3000, 4 * (performance.now() - began)));
}
setTimeout(keepUp, 3000);
