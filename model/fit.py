from model.preflight import check_fit as check_fit
