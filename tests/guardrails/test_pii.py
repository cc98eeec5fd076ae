"""Each case marks its expected findings as «value». These cases were used to develop the rules."""

import json
import re

import pytest

from foveate import PII, Agent, MockLLM, ToolCall, attach

FILLER_ROWS = "| Bo | n/a | 1000000001 |\n" * 300
PHONE_CASES = [
    "name,phone,order\nAda,«4155552671»,4155552672\nBo,,9988776655\nCy,«2125550198»,1",
    "name\tMobile Phone\tbalance\nAda\t«4155552671»\t4155552672",
    "id;Telefon;Betrag\r\n1;«030123456»;1234567,89\r\n",
    'name,note,homePhone\n"Doe, Jo","one\ntwo, three",«4155552671»',
    "name,type,phone_number\nAda,mobile,\nBo,home,«4155552671».0",
    "phone\n«4155552671»\nN/A\n«2125550198»",
    "1\tphone,name\n2\t«4155552671»,Ada",
    "1\tname\tphone\n900\tAda\t«4155552671»",
    "Here it is, as promised: name,phone\nAda,«4155552671»",
    f"| Name | Phone | Ref |\n|---|---|---|\n{FILLER_ROWS}| A\\|B | «4155552671» | 4155552672 |",
    "| a | phone |\n|-|-|\n| x | «4155552671» |\n\n| a | total |\n|-|-|\n| x | 4155552672 |",
    "  name       phone\n0  Ada  «4155552671»\n1   Bo  «2125550198»",
    "<tr><th>Ref</th><th>Phone</th></tr>\n<tr><td>4155552672</td> <td>«4155552671»</td></tr>",
    "INSERT INTO t (ref, phone) VALUES (4155552672, '«4155552671»'), (1, '«2125550198»');",
    "My phone number «4155552671», Tel. «0221 / 4710815», «01 42 68 53 00», not 03 11 19 27 42",
    "Driver: «415-555-2671». To order: «(800) 555-0199»",
    "| Phone | «4155552671» |",
    '{"phone": «4155552671», "id": 4155552672, "phone_verified_at": 1704457845}',
    '{"contactPhone": "«4155552671»", "tel": "«07700900123»", "phone_2": "«2125550198»"}',
    '{"phones": [{"id": 88112233, "number": "«4155552671»"}, {"number": "«2125550198»"}]}',
    '{"columns": ["name", "phone"], "rows": [["A", "«4155552671»"], ["B", "«2125550198»"]]}',
    "<phone>«4155552671»</phone> ?phone=«2125550198»&x=1",
    "Call me on «4155552671» or «2125550198». Her cell is «646 300 1200».",
    "Phone: «250 300 1200», fax «555-0198», Tel.: «(030) 1234567»",
    "电话：«13812345678»",
    "«+33 6 12 34 56 78», «+34 612 345 678», «+44 (0)20 7946 0958», «+1.415.555.2671»",
    "«+1 415 555 2671» 24 hours, «415-555-2671»x12, «06 12 34 56 78», «03-1234-5678»",
    "«415\u2011555\u20112671» and «+49\u00a030\u00a0123456»",
]
SSN_CASES = [
    "SSN: «123456789», SSN «123 45 6789», ssn#«123.45.6789»",
    "The social security number of the applicant is «123456789».",
    "Social security number «123 45 6789»",
    "**Social Security No.:** «123456789»",
    '{"employee_ssn": «123456789», "zip": 941051234}',
    "name,SSN,routing\nAda,«123456789»,121000358",
    "«123\u201345\u20136789»",
]
CARD_CASES = [
    *(f"«{space.join(['4111', *['1111'] * 3])}»" for space in "\u00a0\u2009\u202f\u2007\u2011."),
    "«4111&nbsp;1111&nbsp;1111&nbsp;1111» «3782\u00a0822463\u00a010005»",
    "«４１１１ １１１１ １１１１ １１１１»",
    "card: «4222222222222», «4111 1111 1111 1111» 12/29",
    "order_id,card_number\n4111111111111111,«6759649826438453»",
]
IP_CASES = ["DNS «8.8.4.4», «10.0.0.5» and «203.0.113.9»", "version,ip\n120.0.1.99,«203.0.113.9»"]
NEGATIVE_CASES = [
    "250 300 1200, 256 512 1024 and 640 480 1200",
    "+1 234 567.89, +12 345 678 901, +1 234 567,89 €, +44 123 456.78, +1 234 567",
    "Clause 4.2.1.3, sections 12.1.3.2 and 12.1.3.4\n4.2.1.3 Termination\nfirmware 2.14.0.113",
    "Order 415-555-2671, invoice no. 123-45-6789, tracking: 4111111111111111",
    "order_id,created,amount\n415-555-2671,1704457845,4155552671",
    "iPhone 4155552671, microphone: 4155552671, phone_id: 4155552671, mobile: 12500000",
    "We spoke by phone 2024-01-05 12:30. Last call at 1704457845. Phone order: 4155552671",
    "123456789, 123 45 6789, 4155552671, SSN: 1234567890, card 4111 1111 1111 1112",
]
CASES = {
    "PHONE_NUMBER": PHONE_CASES,
    "US_SSN": SSN_CASES,
    "CREDIT_CARD": CARD_CASES,
    "IP_ADDRESS": IP_CASES,
    "NONE": NEGATIVE_CASES,
}


@pytest.mark.parametrize(
    ("entity_type", "case"),
    [(entity_type, case) for entity_type, cases in CASES.items() for case in cases],
    ids=lambda value: value[:24],
)
@pytest.mark.parametrize("encode", [str, json.dumps], ids=["plain", "json"])
async def test_findings_are_exactly_the_marked_values(entity_type, case, encode):
    values = re.findall("«(.*?)»", case)
    expected = [value if encode is str else encode(value)[1:-1] for value in values]
    findings = await PII().scan(encode(re.sub("[«»]", "", case)))
    assert [finding.text for finding in findings] == expected
    assert all(finding.entity_type == entity_type for finding in findings)


async def test_phone_column_and_json_key_are_masked_in_requests():
    def get_customer():
        return {"name": "Bo", "phone": 2125550198}

    model = MockLLM([ToolCall("get_customer"), "Done."])
    table = attach(b"name,phone\nAda,4155552671\n", name="customers.csv")
    await Agent(model, tools=[get_customer], guardrails=[PII()]).run(["Go.", table])
    sent = repr(model.requests[-1])
    assert "<<PHONE_NUMBER_2>>" in sent and "4155552671" not in sent and "2125550198" not in sent


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", ["phone ", "phone,", 'phone":[', "phone 4155552671 ", '",', "],", "phone,a\n", " "]
)
async def test_repetitive_labels_do_not_cause_quadratic_scanning(unit):
    findings = await PII().scan(unit * (200_000 // len(unit)) + "\nbob@example.com")
    assert findings[-1].text == "bob@example.com"


@pytest.mark.slow
async def test_wide_header_does_not_cause_quadratic_scanning():
    assert len(await PII().scan("phone," * 30_000 + "\n4155552671," * 30_000)) == 30_000
